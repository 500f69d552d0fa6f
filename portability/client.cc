// Uses a wheel's library from a program that has another C++ runtime, as PyTorch has.
#include <shoehorn.h>

#include <cstdio>
#include <cstring>
#include <stdexcept>

extern "C" void* shoehorn_torch_allocate(size_t size, int gpu, void* stream);

int main() {
  shoehorn_tier* host = shoehorn_open_host();
  uintptr_t block = host ? shoehorn_allocate(host, 1000, nullptr) : 0;
  if (!block || shoehorn_get_stats(host).live_bytes != 1000 || shoehorn_free(host, block)) return 1;
  try {
    shoehorn_torch_allocate(1000, -1, nullptr);
  } catch (const std::runtime_error& error) {
    if (strcmp(error.what(), shoehorn_last_error())) return 1;
    puts("A C++ program used the library, and caught its exception.");
    return 0;
  }
  return 1;
}
