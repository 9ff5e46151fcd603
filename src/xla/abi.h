/* The part of XLA's foreign function interface that the handler uses, as of its version 0.1.
 *
 * XLA only appends to these structs, so each is declared up to the last field that is needed.
 * tests/python/bridge/xla_layout.cc compares them with the header that jaxlib ships.
 */
#ifndef TMM_XLA_ABI_H
#define TMM_XLA_ABI_H

#include <stddef.h>
#include <stdint.h>

enum { TMM_XLA_MAJOR = 0, TMM_XLA_MINOR = 1 };
enum { TMM_XLA_METADATA_EXTENSION = 1 };
enum { TMM_XLA_COMMAND_BUFFER_COMPATIBLE = 1 };
enum { TMM_XLA_INVALID_ARGUMENT = 3 };
enum { TMM_XLA_BUFFER = 1 };
enum { TMM_XLA_ARRAY_ATTRIBUTE = 1 };

/* X(thinmm's dtype, XLA's name, XLA's number), for all that an operation takes or gives. */
#define TMM_XLA_DTYPES(X) \
    X(TMM_I8, S8, 2)      \
    X(TMM_I32, S32, 4)    \
    X(TMM_I64, S64, 5)    \
    X(TMM_U8, U8, 6)      \
    X(TMM_U32, U32, 8)    \
    X(TMM_F16, F16, 10)   \
    X(TMM_F32, F32, 11)   \
    X(TMM_BF16, BF16, 16) \
    X(TMM_F8_E4M3FN, F8E4M3FN, 20)

typedef struct tmm_xla_error tmm_xla_error;
typedef struct tmm_xla_context tmm_xla_context;

typedef struct tmm_xla_extension {
    size_t struct_size;
    int32_t type;
    struct tmm_xla_extension *next;
} tmm_xla_extension;

/* How nearly every struct starts. */
typedef struct tmm_xla_header {
    size_t struct_size;
    tmm_xla_extension *extension_start;
} tmm_xla_header;

typedef struct tmm_xla_version {
    tmm_xla_header header;
    int32_t major_version, minor_version;
} tmm_xla_version;

typedef struct tmm_xla_metadata {
    size_t struct_size;
    tmm_xla_version api_version;
    uint32_t traits;
} tmm_xla_metadata;

typedef struct tmm_xla_metadata_extension {
    tmm_xla_extension extension_base;
    tmm_xla_metadata *metadata;
} tmm_xla_metadata_extension;

/* Always row-major. */
typedef struct tmm_xla_buffer {
    tmm_xla_header header;
    int32_t dtype;
    void *data;
    int64_t rank;
    int64_t *dims;
} tmm_xla_buffer;

/* A call's arguments, or its results. */
typedef struct tmm_xla_buffers {
    tmm_xla_header header;
    int64_t size;
    int32_t *types;
    tmm_xla_buffer **items;
} tmm_xla_buffers;

typedef struct tmm_xla_array {
    int32_t dtype;
    size_t size; /* In elements. */
    void *data;
} tmm_xla_array;

typedef struct tmm_xla_attributes {
    tmm_xla_header header;
    int64_t size;
    int32_t *types;
    void *names;
    void **attrs;
} tmm_xla_attributes;

typedef struct tmm_xla_error_request {
    tmm_xla_header header;
    const char *message;
    int32_t errc;
} tmm_xla_error_request;

typedef struct tmm_xla_stream_request {
    tmm_xla_header header;
    tmm_xla_context *ctx;
    void *stream;
} tmm_xla_stream_request;

typedef struct tmm_xla_device_request {
    tmm_xla_header header;
    tmm_xla_context *ctx;
    int32_t device_ordinal;
} tmm_xla_device_request;

typedef struct tmm_xla_api {
    tmm_xla_header header;
    tmm_xla_version api_version;
    const void *internal_api;
    tmm_xla_error *(*create_error)(tmm_xla_error_request *request);
    void *unused_before_stream[3];
    tmm_xla_error *(*get_stream)(tmm_xla_stream_request *request);
    void *unused_before_device[12];
    tmm_xla_error *(*get_device)(tmm_xla_device_request *request);
} tmm_xla_api;

typedef struct tmm_xla_frame {
    tmm_xla_header header;
    const tmm_xla_api *api;
    tmm_xla_context *ctx;
    int32_t stage;
    tmm_xla_buffers args, rets;
    tmm_xla_attributes attrs;
} tmm_xla_frame;

#endif
