// Puts an arena for each GPU under XLA's `cuda_async` allocator.
#pragma once

namespace shoehorn::cuda_hook {

// Must run before the plugin first looks up a function of the driver.
bool Install(const char* plugin);

}  // namespace shoehorn::cuda_hook
