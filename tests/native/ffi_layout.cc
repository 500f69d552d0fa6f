// Compiles only if `xla_ffi.h` lays its fields out as the installed jaxlib's header does.
#include "xla/ffi/api/c_api.h"
#include "xla_ffi.h"

using namespace shoehorn::ffi;

#define SAME(ours, our_field, theirs, their_field) \
  static_assert(offsetof(ours, our_field) == offsetof(struct theirs, their_field))

SAME(Call, api, XLA_FFI_CallFrame, api);
SAME(Call, context, XLA_FFI_CallFrame, ctx);
SAME(Call, operands.buffers, XLA_FFI_CallFrame, args.args);
SAME(Call, results.buffers, XLA_FFI_CallFrame, rets.rets);
SAME(Call, attributes.values, XLA_FFI_CallFrame, attrs.attrs);
SAME(Buffer, data, XLA_FFI_Buffer, data);
SAME(Scalar, value, XLA_FFI_Scalar, value);
SAME(Api, new_error, XLA_FFI_Api, XLA_FFI_Error_Create);
SAME(Api, stream, XLA_FFI_Api, XLA_FFI_Stream_Get);
SAME(Api, run, XLA_FFI_Api, XLA_FFI_RunId_Get);
SAME(Api, device, XLA_FFI_Api, XLA_FFI_DeviceOrdinal_Get);
SAME(Question<void*>, answer, XLA_FFI_Stream_Get_Args, stream);
SAME(Question<int64_t>, answer, XLA_FFI_RunId_Get_Args, run_id);
SAME(Question<int32_t>, answer, XLA_FFI_DeviceOrdinal_Get_Args, device_ordinal);
SAME(NewError, message, XLA_FFI_Error_Create_Args, message);
SAME(NewError, code, XLA_FFI_Error_Create_Args, errc);
SAME(MetadataRequest, metadata, XLA_FFI_Metadata_Extension, metadata);
SAME(Metadata, version.minor, XLA_FFI_Metadata, api_version.minor_version);
SAME(Metadata, traits, XLA_FFI_Metadata, traits);

static_assert(MetadataRequest::kType == XLA_FFI_Extension_Metadata);
static_assert(NewError::kResourceExhausted == XLA_FFI_Error_Code_RESOURCE_EXHAUSTED);
static_assert(NewError::kInternal == XLA_FFI_Error_Code_INTERNAL);
