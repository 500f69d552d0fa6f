#include "cuda_hook.h"

#include <cstdio>
#include <cstring>
#include <string_view>

#include "cuda_device.h"
#include "xla_requests.h"

namespace shoehorn::cuda_hook {
namespace {

using cuda::Device;
using cuda::driver;

thread_local bool was_refused = false;

// XLA has made the device's context current, and passes its compute stream.
cuda::Result Allocate(size_t* out, size_t size, cuda::Handle /*pool*/, cuda::Handle stream) {
  int ordinal;
  if (cuda::Result result = driver().CtxGetDevice(&ordinal)) return result;
  Device* device = Device::Open(ordinal);
  if (device && !device->compute) {
    device->SetLasts(stream, true);
    device->compute = stream;
  }
  *out = device ? AllocateForXla(device->memory, size, stream) : 0;
  was_refused = !*out;
  if (!device) fprintf(stderr, "Shoehorn: %s\n", shoehorn_last_error());
  return was_refused ? cuda::kOutOfMemory : cuda::kSuccess;
}

cuda::Result Free(size_t address, cuda::Handle stream) {
  Device* device = Device::Owner(address);
  if (device && device->memory.Free(address)) return cuda::kSuccess;
  return driver().MemFreeAsync(address, stream);
}

// The compute stream goes when JAX shuts down, and other libraries may use the pool after that.
cuda::Result DestroyStream(cuda::Handle stream) {
  for (int ordinal = 0; ordinal < Device::kMost; ++ordinal) {
    Device* device = Device::Find(ordinal);
    if (!device || device->compute != stream || device->memory.IsParents()) continue;
    device->SetLasts(stream, false);
    device->Synchronize();
    for (Tier* tier : {&device->memory, &device->pinned}) tier->ForgetStream(stream);
    device->compute = nullptr;
  }
  return driver().StreamDestroy(stream);
}

// cuDNN sets an algorithm up when it first runs, with calls that only a relaxed capture allows.
// Autotuning does that beforehand, but not for an executable that comes from JAX's cache.
cuda::Result BeginCapture(cuda::Handle stream, cuda::Handle graph, const void* nodes,
                          const void* edges, size_t count, int /*mode*/) {
  return driver().StreamBeginCapture(stream, graph, nodes, edges, count, cuda::kRelaxed);
}

// For each refusal XLA logs dozens of lines about CUDA's own pool, which isn't in use. While
// algorithms and FFTs are tried, refusals are expected. Any other reaches Python as an exception.
// XLA also prints each operation that it lacked memory to tune, which `fit` then compiles untuned.
size_t Write(const void* text, size_t size, size_t count, FILE* file) {
  std::string_view message(static_cast<const char*>(text), size * count);
  auto has = [&](std::string_view part) { return message.find(part) != message.npos; };
  bool is_of_refusal =
      has(" gpu_cudamallocasync_allocator.cc:") || has(" cuda_fft.cc:") || has("/fft_thunk.cc:");
  bool is_expected = file == stderr && message.find('E') == 0 &&
                     ((was_refused && is_of_refusal) ||
                      (HasCeiling() && has("] Could not get config for HLO")));
  return is_expected ? count : fwrite(text, size, count, file);
}

// The plugin links no driver: it looks each function up on first use.
void* LookUp(void* library, const char* name) {
  if (strcmp(name, "cuMemAllocFromPoolAsync") == 0) return reinterpret_cast<void*>(Allocate);
  if (strcmp(name, "cuMemFreeAsync") == 0) return reinterpret_cast<void*>(Free);
  if (strcmp(name, "cuStreamDestroy_v2") == 0) return reinterpret_cast<void*>(DestroyStream);
  if (strcmp(name, "cuStreamBeginCaptureToGraph") == 0) {
    return reinterpret_cast<void*>(BeginCapture);
  }
  return os::FindSymbol(library, name);
}

}  // namespace

bool Install(const char* plugin) {
  os::Rebind(plugin, "fwrite", reinterpret_cast<void*>(Write));
  return os::Rebind(plugin, "dlsym", reinterpret_cast<void*>(LookUp));
}

}  // namespace shoehorn::cuda_hook
