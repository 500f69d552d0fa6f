// What an arena's addresses stand for. This is all that differs between the tiers.
#pragma once

#include <memory>
#include <string>

#include "os.h"

namespace shoehorn {

// A CUDA stream. Only a GPU's tiers have any.
using Stream = void*;

// As `MEMORIES` in `_report/format.py`.
enum class Memory { kHost, kFile, kDevice, kPinned };

// One reserved address range, whose pages hold memory only while they are committed.
class Backing {
 public:
  virtual ~Backing() = default;

  // Both take whole pages. A commit that fails leaves nothing committed.
  virtual bool Commit(Range pages) = 0;
  virtual void Decommit(Range pages) = 0;
  // What could still be committed, where others draw on the same memory.
  virtual size_t Spare() const { return available; }
  // The `ulimit` that keeps `Spare` down, or null.
  virtual const char* Ulimit() const { return nullptr; }
  // What the system says is taken, in the pool and beside it, or 0 if it can't tell.
  virtual size_t InUse() const { return 0; }

  // A block is handed to a stream, which must run after the work that was queued when those bytes
  // were released. Settle waits for all such work.
  virtual void Acquire(Range, Stream) {}
  virtual void Release(Range, Stream) {}
  virtual void Settle() {}

  // Called in the child of a fork. Returns whether the child has its own copy of the memory.
  virtual bool Inherit() { return false; }

  std::string name;      // such as "host memory"
  Range addresses{};     // page-aligned, and never from 0
  size_t page = 0;       // a power of two
  size_t available = 0;  // the most that the system could give
  Memory memory = Memory::kHost;
  int gpu = 0;
};

// Addresses are cheap, and spare ones let a large block in wherever the live ones lie. But a
// process has only 128 TiB of them, for all its tiers.
inline size_t AddressesFor(size_t available, size_t page) {
  return RoundUp(std::clamp(size_t{1} << 41, 4 * available, 16 * available), page);
}

// Pinned pages can't be swapped out, so with more of them the kernel would kill a process.
size_t PinnableBytes();
// The last words of an error about addresses that couldn't be reserved.
std::string AddressAdvice();

// Pageable host memory.
//
// Writable addresses count against `ulimit -d`, strict overcommit and Windows's commit limit even
// while they hold nothing. So only the chunks around committed pages are writable. Page by page,
// that would take a system call for each, and more mappings than `vm.max_map_count` allows.
class HostBacking : public Backing {
 public:
  // Leaves `addresses` empty if they can't be reserved.
  explicit HostBacking(size_t page_bytes);
  ~HostBacking() override;
  bool Commit(Range pages) override;
  void Decommit(Range pages) override;
  size_t Spare() const override;
  const char* Ulimit() const override;
  size_t InUse() const override { return os::ResidentBytes(); }
  bool Inherit() override { return true; }

 private:
  // The chunks that these pages need, and that no committed page does.
  Range ChunksOnlyFor(Range pages) const;

  size_t chunk_;
  Range mapping_{};
  RangeIndex committed_;
};

// A temporary file. Addresses are offsets into it, to read and write at: a mapping would count
// as resident memory, and would turn a full disk into a signal.
class FileBacking : public Backing {
 public:
  // Leaves `addresses` empty, and sets errno, if the file can't be made.
  explicit FileBacking(const std::string& folder);
  ~FileBacking() override;
  bool Commit(Range pages) override;
  void Decommit(Range pages) override { os::GiveRoomBack(file_, pages); }
  size_t Spare() const override;
  const char* Ulimit() const override;
  bool Inherit() override;

  // Returns 0 or an errno value.
  int Move(bool to_file, size_t host_address, size_t offset, size_t size) const;
  bool IsInRam() const { return os::IsInRam(file_); }

 private:
  os::File file_;
};

}  // namespace shoehorn
