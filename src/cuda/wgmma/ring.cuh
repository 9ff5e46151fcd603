// The wgmma kernel's ring: stages of x and of weights in shared memory, and their barriers.
#pragma once

#include "cuda/common/arguments.cuh"
#include "cuda/ptx/hopper.cuh"

namespace tmm {

// A place in the ring. A stage is full once both producers' bytes are there, and empty once every
// consumer warp has arrived.
template <tmm_encoding ENCODING, int TOKENS>
struct Ring {
    static constexpr int X_BYTES = TOKENS * TMM_ROW_BYTES;

    char *shared;
    uint32_t barriers;
    int stages, weight_bytes;
    int stage = 0;
    uint32_t parity = 0;

    TMM_DEVICE Ring(const Arguments &a, char *memory)
        : shared(memory),
          barriers(shared_address(memory + a.block.ring_barriers)),
          stages(a.schedule.stages),
          weight_bytes(a.schedule.panels * TMM_UNIT_BYTES(ENCODING)) {}

    TMM_DEVICE uint32_t full(int s) const { return barriers + 16 * s; }
    TMM_DEVICE uint32_t empty(int s) const { return barriers + 16 * s + 8; }
    TMM_DEVICE char *x() const { return shared + stage * X_BYTES; }
    TMM_DEVICE char *weights() const { return shared + stages * X_BYTES + stage * weight_bytes; }
    TMM_DEVICE void wait_until_full() const { wait_for_phase(full(stage), parity); }
    TMM_DEVICE void wait_until_empty() const { wait_for_phase(empty(stage), parity ^ 1); }

    TMM_DEVICE void advance(int steps = 1) {
        stage += steps;
        if (stage >= stages) stage -= stages, parity ^= 1;
    }
};

template <int TOKENS>
TMM_DEVICE int sharers_of(const Arguments &a) {
    return TOKENS >= TMM_WGMMA_WIDE_TOKENS ? a.schedule.sharers : 1;
}

TMM_DEVICE bool in_cluster(const Arguments &a) {
    return a.schedule.splits + a.schedule.sharers > 2;
}

} // namespace tmm
