// What the handle in `shoehorn.h` points to: an arena, and what copies need to know of its backing.
#pragma once

#include "../include/shoehorn.h"
#include "arena.h"

namespace shoehorn::cuda {
class Device;
}

struct shoehorn_tier : shoehorn::Arena {
  using Arena::Arena;

  shoehorn::cuda::Device* gpu = nullptr;  // of device and pinned memory
  const shoehorn::FileBacking* file = nullptr;
};

namespace shoehorn {

using Tier = shoehorn_tier;

// Sets errno and the text of `shoehorn_last_error`. Returns the code.
int Fail(int code, std::string text);
int FailInChild(const Tier& tier);
int FailForAddress(const Tier& tier, size_t address);

// Copies between a file and the host, without checking the blocks.
int MoveInFile(const Tier& tier, bool to_file, size_t host_address, size_t offset, size_t size);

}  // namespace shoehorn
