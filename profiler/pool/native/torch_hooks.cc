// The functions that PyTorch's pluggable allocator calls.
#include <stdexcept>

#include "cuda_device.h"
#include "export.h"

using shoehorn::cuda::Device;

// PyTorch wouldn't notice a null pointer. It turns this exception into a RuntimeError, and the
// libraries that retry with a smaller batch know that by its first words.
EXPORT void* shoehorn_torch_allocate(size_t size, int gpu, void* stream) {
  shoehorn_tier* tier = shoehorn_open_device(gpu);
  if (!tier) throw std::runtime_error(shoehorn_last_error());
  if (size_t block = shoehorn_allocate(tier, size, stream)) return reinterpret_cast<void*>(block);
  throw std::runtime_error(std::string("CUDA out of memory. ") + shoehorn_last_error());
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
