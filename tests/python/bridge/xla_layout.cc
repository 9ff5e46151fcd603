// Compiles only if thinmm's private declarations agree with the c_api.h that jaxlib ships.
#include <xla/ffi/api/c_api.h>

#include <cstddef>

#include "xla/abi.h"

#define RENAMED(ours, our_field, theirs, their_field)                          \
    static_assert(offsetof(ours, our_field) == offsetof(theirs, their_field)); \
    static_assert(sizeof(ours{}.our_field) == sizeof(theirs{}.their_field))
#define SAME(ours, theirs, field) RENAMED(ours, field, theirs, field)
#define HEADER(ours, theirs)                                \
    RENAMED(ours, header.struct_size, theirs, struct_size); \
    RENAMED(ours, header.extension_start, theirs, extension_start)

HEADER(tmm_xla_frame, XLA_FFI_CallFrame);
SAME(tmm_xla_frame, XLA_FFI_CallFrame, api);
SAME(tmm_xla_frame, XLA_FFI_CallFrame, ctx);
SAME(tmm_xla_frame, XLA_FFI_CallFrame, args.size);
SAME(tmm_xla_frame, XLA_FFI_CallFrame, args.types);
RENAMED(tmm_xla_frame, args.items, XLA_FFI_CallFrame, args.args);
SAME(tmm_xla_frame, XLA_FFI_CallFrame, rets.size);
SAME(tmm_xla_frame, XLA_FFI_CallFrame, rets.types);
RENAMED(tmm_xla_frame, rets.items, XLA_FFI_CallFrame, rets.rets);
SAME(tmm_xla_frame, XLA_FFI_CallFrame, attrs.size);
SAME(tmm_xla_frame, XLA_FFI_CallFrame, attrs.types);
SAME(tmm_xla_frame, XLA_FFI_CallFrame, attrs.attrs);

SAME(tmm_xla_metadata_extension, XLA_FFI_Metadata_Extension, extension_base.type);
SAME(tmm_xla_metadata_extension, XLA_FFI_Metadata_Extension, metadata);
SAME(tmm_xla_metadata, XLA_FFI_Metadata, api_version.major_version);
SAME(tmm_xla_metadata, XLA_FFI_Metadata, api_version.minor_version);
SAME(tmm_xla_metadata, XLA_FFI_Metadata, traits);
HEADER(tmm_xla_version, XLA_FFI_Api_Version);

SAME(tmm_xla_buffer, XLA_FFI_Buffer, dtype);
SAME(tmm_xla_buffer, XLA_FFI_Buffer, data);
SAME(tmm_xla_buffer, XLA_FFI_Buffer, rank);
SAME(tmm_xla_buffer, XLA_FFI_Buffer, dims);
SAME(tmm_xla_array, XLA_FFI_Array, dtype);
SAME(tmm_xla_array, XLA_FFI_Array, size);
SAME(tmm_xla_array, XLA_FFI_Array, data);

RENAMED(tmm_xla_api, create_error, XLA_FFI_Api, XLA_FFI_Error_Create);
RENAMED(tmm_xla_api, get_stream, XLA_FFI_Api, XLA_FFI_Stream_Get);
RENAMED(tmm_xla_api, get_device, XLA_FFI_Api, XLA_FFI_DeviceOrdinal_Get);
HEADER(tmm_xla_error_request, XLA_FFI_Error_Create_Args);
SAME(tmm_xla_error_request, XLA_FFI_Error_Create_Args, message);
SAME(tmm_xla_error_request, XLA_FFI_Error_Create_Args, errc);
HEADER(tmm_xla_stream_request, XLA_FFI_Stream_Get_Args);
SAME(tmm_xla_stream_request, XLA_FFI_Stream_Get_Args, ctx);
SAME(tmm_xla_stream_request, XLA_FFI_Stream_Get_Args, stream);
HEADER(tmm_xla_device_request, XLA_FFI_DeviceOrdinal_Get_Args);
SAME(tmm_xla_device_request, XLA_FFI_DeviceOrdinal_Get_Args, ctx);
SAME(tmm_xla_device_request, XLA_FFI_DeviceOrdinal_Get_Args, device_ordinal);

static_assert(TMM_XLA_MAJOR == XLA_FFI_API_MAJOR && TMM_XLA_MINOR <= XLA_FFI_API_MINOR);
static_assert(+TMM_XLA_METADATA_EXTENSION == +XLA_FFI_Extension_Metadata);
static_assert(+TMM_XLA_COMMAND_BUFFER_COMPATIBLE ==
              +XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE);
static_assert(+TMM_XLA_INVALID_ARGUMENT == +XLA_FFI_Error_Code_INVALID_ARGUMENT);
static_assert(+TMM_XLA_BUFFER == +XLA_FFI_ArgType_BUFFER);
static_assert(+TMM_XLA_BUFFER == +XLA_FFI_RetType_BUFFER);
static_assert(+TMM_XLA_ARRAY_ATTRIBUTE == +XLA_FFI_AttrType_ARRAY);
#define SAME_DTYPE(ours, theirs, number) static_assert(XLA_FFI_DataType_##theirs == (number));
TMM_XLA_DTYPES(SAME_DTYPE)
