// What an arena's addresses stand for. This is all that differs between the tiers.
#pragma once

#include <memory>

#include "range_index.h"

namespace shoehorn {

// One reserved address range, whose pages hold memory only while they are committed.
class Backing {
 public:
  virtual ~Backing() = default;

  // Both take whole pages. A commit that fails leaves nothing committed.
  virtual bool Commit(Range pages) = 0;
  virtual void Decommit(Range pages) = 0;
  // Waits for queued work that may still touch freed blocks.
  virtual void Settle() {}
  // What could still be committed, where others draw on the same memory.
  virtual size_t Spare() const { return available; }

  Range addresses{};     // page-aligned, and never from 0
  size_t page = 0;       // a power of two
  size_t available = 0;  // the most that the system could give
};

// Addresses are cheap, and spare ones let a large block in wherever the live ones lie.
constexpr size_t kAddressesPerByte = 4;

// Pageable host memory.
class HostBacking : public Backing {
 public:
  // Leaves `addresses` empty if they can't be reserved.
  explicit HostBacking(size_t page_bytes);
  ~HostBacking() override;
  bool Commit(Range) override { return true; }
  void Decommit(Range pages) override;

 private:
  void* mapping_;
};

// An open file. Addresses are offsets into it, for pread and pwrite: a mapping would count as
// resident memory, and would turn a full disk into a signal.
class FileBacking : public Backing {
 public:
  explicit FileBacking(int descriptor);
  bool Commit(Range pages) override;
  void Decommit(Range pages) override;

 private:
  int descriptor_;
};

inline size_t RoundDown(size_t bytes, size_t unit) { return bytes & ~(unit - 1); }
inline size_t RoundUp(size_t bytes, size_t unit) { return RoundDown(bytes + unit - 1, unit); }

}  // namespace shoehorn
