// The calls of the CUDA driver that we use, found at run time so that building needs no toolkit.
#pragma once

#include <cstddef>
#include <string>

#include "os.h"

namespace shoehorn::cuda {

using Result = int;
using Handle = void*;  // a context, a stream, an event or a memory pool

constexpr Result kSuccess = 0, kOutOfMemory = 2, kNotFound = 500, kNotReady = 600;
constexpr unsigned kNonBlocking = 1, kUntimed = 2;  // flags of a stream and of an event
constexpr int kOnDevice = 1, kOnNumaNode = 3;       // types of a location
constexpr int kRelaxed = 2;                         // a mode of stream capture
constexpr int kIntegrated = 18, kNearestNumaNode = 134;  // attributes of a device

// These have the layouts of CUmemLocation, CUmemAllocationProp and CUmemAccessDesc.
struct Location {
  int type = kOnDevice;
  int id = 0;
};
struct AllocationProperties {
  int type = 1;  // resident
  int shareable_as = 0;
  Location location;
  void* windows_only = nullptr;
  unsigned char flags[8] = {};
};
struct Access {
  Location location;
  int flags = 3;  // read and write
};

template <class... Arguments>
class Call {
 public:
  explicit Call(const char* name) {
    static void* library = os::LoadCudaDriver();
    if (library) function_ = reinterpret_cast<decltype(function_)>(os::FindSymbol(library, name));
  }
  Result operator()(Arguments... arguments) const {
    return function_ ? function_(arguments...) : kNotFound;
  }

 private:
  Result (*function_)(Arguments...) = nullptr;
};

struct Driver {
  Call<unsigned> Init{"cuInit"};
  Call<Result, const char**> GetErrorString{"cuGetErrorString"};
  Call<int*> DeviceGetCount{"cuDeviceGetCount"};
  Call<int*, int, int> DeviceGetAttribute{"cuDeviceGetAttribute"};
  Call<Handle*, int> DevicePrimaryCtxRetain{"cuDevicePrimaryCtxRetain"};
  Call<size_t*, int> DeviceTotalMem{"cuDeviceTotalMem_v2"};
  Call<int*, int, int> DeviceCanAccessPeer{"cuDeviceCanAccessPeer"};
  Call<size_t*, size_t*> MemGetInfo{"cuMemGetInfo_v2"};
  Call<int*> CtxGetDevice{"cuCtxGetDevice"};
  Call<Handle*> CtxGetCurrent{"cuCtxGetCurrent"};
  Call<Handle> CtxPushCurrent{"cuCtxPushCurrent_v2"};
  Call<Handle*> CtxPopCurrent{"cuCtxPopCurrent_v2"};

  Call<size_t*, const AllocationProperties*, int> MemGetGranularity{
      "cuMemGetAllocationGranularity"};
  Call<size_t*, size_t, size_t, size_t, size_t> MemAddressReserve{"cuMemAddressReserve"};
  Call<size_t, size_t> MemAddressFree{"cuMemAddressFree"};
  Call<size_t*, size_t, const AllocationProperties*, size_t> MemCreate{"cuMemCreate"};
  Call<size_t> MemRelease{"cuMemRelease"};
  Call<size_t, size_t, size_t, size_t, size_t> MemMap{"cuMemMap"};
  Call<size_t, size_t> MemUnmap{"cuMemUnmap"};
  Call<size_t, size_t, const Access*, size_t> MemSetAccess{"cuMemSetAccess"};
  Call<size_t, size_t, unsigned> MemHostRegister{"cuMemHostRegister_v2"};
  Call<size_t> MemHostUnregister{"cuMemHostUnregister"};
  Call<size_t, Handle> MemFreeAsync{"cuMemFreeAsync"};
  Call<size_t, size_t, size_t, Handle> MemcpyAsync{"cuMemcpyAsync"};

  Call<Handle*, unsigned> StreamCreate{"cuStreamCreate"};
  Call<Handle> StreamDestroy{"cuStreamDestroy_v2"};
  Call<Handle, unsigned long long*> StreamGetId{"cuStreamGetId"};
  Call<Handle> StreamSynchronize{"cuStreamSynchronize"};
  Call<Handle, Handle, unsigned> StreamWaitEvent{"cuStreamWaitEvent"};
  Call<Handle, Handle, const void*, const void*, size_t, int> StreamBeginCapture{
      "cuStreamBeginCaptureToGraph"};
  Call<Handle*, unsigned> EventCreate{"cuEventCreate"};
  Call<Handle, Handle> EventRecord{"cuEventRecord"};
  Call<Handle> EventQuery{"cuEventQuery"};
  Call<Handle> EventSynchronize{"cuEventSynchronize"};
  Call<float*, Handle, Handle> EventElapsedTime{"cuEventElapsedTime"};
  Call<Handle> EventDestroy{"cuEventDestroy_v2"};
};

inline const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

inline std::string Describe(Result result) {
  const char* text = nullptr;
  if (driver().GetErrorString(result, &text) == kNotFound) {
    return std::string(os::kCudaDriver) + " wasn't found";
  }
  return std::string(text ? text : "unknown error") + " (" + std::to_string(result) + ")";
}

// Makes a context the calling thread's, for a scope.
class InContext {
 public:
  explicit InContext(Handle context) {
    Handle current = nullptr;
    driver().CtxGetCurrent(&current);
    pushed_ = current != context && driver().CtxPushCurrent(context) == kSuccess;
  }
  ~InContext() {
    Handle popped;
    if (pushed_) driver().CtxPopCurrent(&popped);
  }

 private:
  bool pushed_;
};

}  // namespace shoehorn::cuda
