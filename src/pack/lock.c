#include "pack/lock.h"

#include <pthread.h>
#include <stdatomic.h>

/* The CPU has the first. GPUs beyond the number of the others share them. */
enum { LOCKS = 17 };

typedef struct device_lock {
    _Alignas(64) pthread_rwlock_t values;
    /* A writer holds this while it waits, or readers that overlap could keep it out for ever. */
    pthread_mutex_t turn;
    atomic_int writers;
} device_lock;

static device_lock locks[LOCKS];
static _Thread_local int32_t times_held;

static void reset_locks(void) {
    for (int32_t i = 0; i < LOCKS; i++) {
        (void)pthread_rwlock_init(&locks[i].values, NULL);
        (void)pthread_mutex_init(&locks[i].turn, NULL);
        atomic_init(&locks[i].writers, 0);
    }
}

/* A child gets no half-written weight, and no lock held by a thread that it lacks. */
static void before_fork(void) { tmm_begin_reading((tmm_device){TMM_CPU, 0}); }

static void in_parent(void) { tmm_end_reading((tmm_device){TMM_CPU, 0}); }

static void in_child(void) {
    times_held = 0;
    reset_locks();
}

static void set_up(void) {
    reset_locks();
    (void)pthread_atfork(before_fork, in_parent, in_child);
}

static device_lock *lock_of(tmm_device device) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, set_up);
    return &locks[device.type == TMM_CPU ? 0 : 1 + (uint32_t)device.index % (LOCKS - 1)];
}

void tmm_begin_reading(tmm_device device) {
    if (times_held++) return;
    device_lock *lock = lock_of(device);
    if (atomic_load_explicit(&lock->writers, memory_order_relaxed)) {
        (void)pthread_mutex_lock(&lock->turn);
        (void)pthread_mutex_unlock(&lock->turn);
    }
    (void)pthread_rwlock_rdlock(&lock->values);
}

void tmm_end_reading(tmm_device device) {
    if (!--times_held) (void)pthread_rwlock_unlock(&lock_of(device)->values);
}

void tmm_begin_writing(tmm_device device) {
    device_lock *lock = lock_of(device);
    times_held++;
    atomic_fetch_add(&lock->writers, 1);
    (void)pthread_mutex_lock(&lock->turn);
    (void)pthread_rwlock_wrlock(&lock->values);
    (void)pthread_mutex_unlock(&lock->turn);
    atomic_fetch_sub(&lock->writers, 1);
}

void tmm_end_writing(tmm_device device) { tmm_end_reading(device); }
