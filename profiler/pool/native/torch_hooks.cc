// The functions that PyTorch's pluggable allocator calls.
#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "cuda_device.h"
#include "export.h"

using shoehorn::cuda::Device;

// Kept out of the function that throws, since the unwinder must find nothing of ours to destroy.
__attribute__((noinline)) static size_t Allocate(size_t size, int gpu, void* stream) {
  shoehorn_tier* tier = shoehorn_open_device(gpu);
  size_t block = tier ? shoehorn_allocate(tier, size, stream) : 0;
  // The libraries that retry with a smaller batch know the error by its first words.
  if (tier && !block) {
    shoehorn::Fail(ENOMEM, std::string("CUDA out of memory. ") + shoehorn_last_error());
  }
  return block;
}

// PyTorch wouldn't notice a null pointer. It turns the exception into a RuntimeError.
EXPORT void* shoehorn_torch_allocate(size_t size, int gpu, void* stream) {
  if (size_t block = Allocate(size, gpu, stream)) return reinterpret_cast<void*>(block);
  if (shoehorn::os::Thrower fail = shoehorn::os::SystemThrower()) fail(shoehorn_last_error());
  fprintf(stderr, "Shoehorn: %s\n", shoehorn_last_error());
  abort();
}

EXPORT void shoehorn_torch_free(void* block, size_t, int, void*) {
  if (Device* device = Device::Owner(size_t(block))) device->memory.Free(size_t(block));
}

EXPORT void shoehorn_torch_record_stream(void* block, void* stream) {
  if (Device* device = Device::Owner(size_t(block))) device->memory.UseOn(size_t(block), stream);
}

EXPORT void shoehorn_torch_empty_cache() {
  for (int gpu = 0; gpu < Device::kMost; ++gpu) {
    if (Device* device = Device::Find(gpu)) device->memory.Trim();
  }
}
