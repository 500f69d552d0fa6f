// Puts an arena for each GPU under XLA's `cuda_async` allocator.
#pragma once

#include "cuda_device.h"

namespace shoehorn::cuda_seam {

// Must run before the plugin first looks up a function of the driver.
bool Install(const char* plugin);

// Null until XLA has allocated on that GPU.
cuda::Device* Find(int ordinal);

}  // namespace shoehorn::cuda_seam
