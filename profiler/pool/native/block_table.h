// The live blocks of an arena, by address: a hash table with linear probing.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "backing.h"

namespace shoehorn {

struct Block {
  size_t address, size;  // as asked for
  Stream stream;
};

class BlockTable {
 public:
  void Add(Block block) {
    if (2 * ++count_ > slots_.size()) Resize(bits_ + 1);
    slots_[SlotOf(block.address)] = block;
  }

  std::optional<Block> Find(size_t address) const {
    const Block& block = slots_[SlotOf(address)];
    return block.address ? std::optional(block) : std::nullopt;
  }

  std::optional<Block> Take(size_t address) {
    size_t empty = SlotOf(address), mask = slots_.size() - 1;
    Block block = slots_[empty];
    if (!block.address) return std::nullopt;
    // Blocks that were pushed past this slot move back, so that no search stops short of them.
    for (size_t slot = (empty + 1) & mask; slots_[slot].address; slot = (slot + 1) & mask) {
      if (((slot - Home(slots_[slot].address)) & mask) >= ((slot - empty) & mask)) {
        slots_[std::exchange(empty, slot)] = slots_[slot];
      }
    }
    slots_[empty].address = 0;
    if (16 * --count_ < slots_.size() && bits_ > kLeastBits) Resize(bits_ - 1);
    return block;
  }

  void Replace(Stream old_stream, Stream new_stream) {
    for (Block& block : slots_) {
      if (block.stream == old_stream) block.stream = new_stream;
    }
  }

  std::vector<Block> Largest(size_t count) const {
    std::vector<Block> largest(std::min(count, count_));
    std::partial_sort_copy(slots_.begin(), slots_.end(), largest.begin(), largest.end(),
                           [](const Block& a, const Block& b) {
                             return std::pair(a.address != 0, a.size) >
                                    std::pair(b.address != 0, b.size);
                           });
    return largest;
  }

  size_t size() const { return count_; }

 private:
  static constexpr int kLeastBits = 10;

  size_t Home(size_t address) const { return address * 0x9E3779B97F4A7C15u >> (64 - bits_); }

  // Where the block is, or else where it would go.
  size_t SlotOf(size_t address) const {
    size_t slot = Home(address), mask = slots_.size() - 1;
    while (slots_[slot].address && slots_[slot].address != address) slot = (slot + 1) & mask;
    return slot;
  }

  void Resize(int bits) {
    bits_ = bits;
    for (const Block& block : std::exchange(slots_, std::vector<Block>(size_t{1} << bits))) {
      if (block.address) slots_[SlotOf(block.address)] = block;
    }
  }

  int bits_ = kLeastBits;
  std::vector<Block> slots_ = std::vector<Block>(size_t{1} << kLeastBits);  // empty at address 0
  size_t count_ = 0;
};

}  // namespace shoehorn
