#include "cuda_seam.h"

#include <atomic>
#include <cstring>

#include "rebind.h"

namespace shoehorn::cuda_seam {
namespace {

using cuda::driver;

constexpr int kMostDevices = 64;

// Never destroyed: XLA frees buffers after the static destructors have run.
std::atomic<cuda::Device*> devices[kMostDevices];

// XLA has made the device's context current, and passes its compute stream.
cuda::Device* CurrentDevice(cuda::Handle stream) {
  int ordinal;
  if (driver().CtxGetDevice(&ordinal) || ordinal >= kMostDevices) return nullptr;
  if (!devices[ordinal]) {
    static std::mutex opening;
    std::lock_guard lock(opening);
    if (!devices[ordinal]) devices[ordinal] = cuda::Device::Open(ordinal, stream);
  }
  return devices[ordinal];
}

// A freed block is handed out again at once, which is safe in the compute stream's order.
cuda::Result Allocate(size_t* out, size_t size, cuda::Handle /*pool*/, cuda::Handle stream) {
  cuda::Device* device = CurrentDevice(stream);
  *out = device ? device->memory.Allocate(size) : 0;
  return *out ? cuda::kSuccess : cuda::kOutOfMemory;
}

cuda::Result Free(size_t address, cuda::Handle stream) {
  for (cuda::Device* device : devices) {
    if (device && device->memory.Owns(address) && device->memory.Free(address)) {
      return cuda::kSuccess;
    }
  }
  return driver().MemFreeAsync(address, stream);
}

// The plugin links no driver: it looks each function up on first use.
void* LookUp(void* library, const char* name) {
  if (strcmp(name, "cuMemAllocFromPoolAsync") == 0) return reinterpret_cast<void*>(Allocate);
  if (strcmp(name, "cuMemFreeAsync") == 0) return reinterpret_cast<void*>(Free);
  return dlsym(library, name);
}

}  // namespace

bool Install(const char* plugin) { return Rebind(plugin, "dlsym", reinterpret_cast<void*>(LookUp)); }

cuda::Device* Find(int ordinal) {
  return 0 <= ordinal && ordinal < kMostDevices ? devices[ordinal].load() : nullptr;
}

}  // namespace shoehorn::cuda_seam
