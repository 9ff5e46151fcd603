/* Turns XLA's call frame into a tmm_xla_call, and a failure into XLA's kind of error. */
#include "xla/handler.h"

#include <stdio.h>
#include <string.h>

#include "cpu/threads/float_mode.h"
#include "error/fail.h"
#include "tensor/layout.h"
#include "thinmm/device.h"
#include "xla/call.h"

/* XLA asks once, as the handler is registered, which version it speaks and what it can do. */
static bool answer_handshake(const tmm_xla_frame *frame) {
    tmm_xla_extension *extension = frame->header.extension_start;
    if (!extension || extension->type != TMM_XLA_METADATA_EXTENSION) return false;
    tmm_xla_metadata *metadata = ((tmm_xla_metadata_extension *)extension)->metadata;
    metadata->api_version =
        (tmm_xla_version){{sizeof(tmm_xla_version), NULL}, TMM_XLA_MAJOR, TMM_XLA_MINOR};
    /* The kernels that a call launches depend on its shapes and settings, never on values. */
    metadata->traits = TMM_XLA_COMMAND_BUFFER_COMPATIBLE;
    return true;
}

static tmm_status refuse_program(tmm_error *err) {
    return TMM_FAIL(err, XLA_PROGRAM_FOREIGN, tmm_version());
}

static tmm_status read_settings(tmm_xla_settings *settings, const tmm_xla_attributes *attributes,
                                tmm_error *err) {
    if (attributes->size != 1 || attributes->types[0] != TMM_XLA_ARRAY_ATTRIBUTE) {
        return refuse_program(err);
    }
    const tmm_xla_array *bytes = attributes->attrs[0];
    if (bytes->size != sizeof *settings) return refuse_program(err);
    memcpy(settings, bytes->data, sizeof *settings);
    const bool is_ours = !strncmp(settings->release, tmm_version(), sizeof settings->release) &&
                         (uint32_t)settings->operation < TMM_XLA_OPERATION_COUNT &&
                         settings->given >> TMM_XLA_MAX_OPERANDS == 0 &&
                         !settings->tactic[sizeof settings->tactic - 1];
    return is_ours ? TMM_OK : refuse_program(err);
}

static tmm_dtype dtype_of(int32_t number) {
#define TRY_DTYPE(ours, theirs, their_number) \
    if (number == (their_number)) return ours;
    TMM_XLA_DTYPES(TRY_DTYPE)
    return TMM_DTYPE_NONE;
}

static tmm_status read_buffer(tmm_tensor *tensor, const tmm_xla_buffers *buffers, int64_t index,
                              tmm_device device, tmm_error *err) {
    if (index >= buffers->size || buffers->types[index] != TMM_XLA_BUFFER) {
        return refuse_program(err);
    }
    const tmm_xla_buffer *buffer = buffers->items[index];
    if (buffer->rank > TMM_MAX_DIMS) return refuse_program(err);
    tensor->data = buffer->data;
    tensor->device = device;
    tensor->dtype = dtype_of(buffer->dtype);
    tensor->ndim = (int32_t)buffer->rank;
    tensor->flags = 0;
    for (int32_t i = 0; i < tensor->ndim; i++) tensor->shape[i] = buffer->dims[i];
    tmm_set_contiguous_strides(tensor);
    return TMM_OK;
}

static tmm_status run(const tmm_xla_frame *frame, tmm_device device, void *stream, tmm_error *err) {
    tmm_xla_call call;
    call.stream = stream;
    TMM_TRY(read_settings(&call.settings, &frame->attrs, err));
    for (int64_t slot = 0, next = 0; slot < TMM_XLA_MAX_OPERANDS; slot++) {
        if (call.settings.given >> slot & 1) {
            TMM_TRY(read_buffer(&call.operands[slot], &frame->args, next++, device, err));
        }
    }
    if (frame->rets.size < 1 || frame->rets.size > TMM_XLA_MAX_RESULTS) return refuse_program(err);
    call.result_count = (int32_t)frame->rets.size;
    for (int32_t i = 0; i < call.result_count; i++) {
        TMM_TRY(read_buffer(&call.results[i], &frame->rets, i, device, err));
    }
    return tmm_xla_run(&call, err);
}

static tmm_xla_error *run_and_report(const tmm_xla_frame *frame, tmm_device device, void *stream) {
    tmm_error err;
    if (run(frame, device, stream, &err) == TMM_OK) return NULL;
    char message[sizeof err.message + 16];
    (void)snprintf(message, sizeof message, "TMM%04d: %s", (int)err.code, err.message);
    tmm_xla_error_request request = {{sizeof request, NULL}, message, TMM_XLA_INVALID_ARGUMENT};
    return frame->api->create_error(&request);
}

tmm_xla_error *tmm_xla_cpu_handler(tmm_xla_frame *frame) {
    if (answer_handshake(frame)) return NULL;
    /* XLA flushes subnormals while a program runs. OpenMP threads that this call starts would keep
     * that mode, and PyTorch uses them too. */
    const tmm_float_mode xla_mode = tmm_swap_float_mode(TMM_IEEE_FLOAT_MODE);
    tmm_xla_error *const failure = run_and_report(frame, (tmm_device){TMM_CPU, 0}, NULL);
    (void)tmm_swap_float_mode(xla_mode);
    return failure;
}

tmm_xla_error *tmm_xla_cuda_handler(tmm_xla_frame *frame) {
    if (answer_handshake(frame)) return NULL;
    tmm_xla_stream_request stream = {{sizeof stream, NULL}, frame->ctx, NULL};
    tmm_xla_device_request device = {{sizeof device, NULL}, frame->ctx, 0};
    tmm_xla_error *failure = frame->api->get_stream(&stream);
    if (!failure) failure = frame->api->get_device(&device);
    if (failure) return failure;
    return run_and_report(frame, (tmm_device){TMM_CUDA, device.device_ordinal}, stream.stream);
}
