// The allocator: first fit by address over one backing, under a limit on committed pages.
#pragma once

#include <map>
#include <unordered_map>

#include "block_table.h"
#include "event.h"
#include "fork.h"
#include "pages.h"

namespace shoehorn {

constexpr size_t kAlignment = 256;
constexpr size_t kUnlimited = SIZE_MAX;
// In memory, smaller blocks have addresses of their own, so that none splits a large hole.
constexpr size_t kLeastLargeBlock = size_t{1} << 20;

struct Stats {
  size_t live, peak;    // bytes asked for
  size_t reserved;      // committed pages
  size_t held;          // pages that live blocks touch, which no trim can give back
  size_t largest_free;  // the largest request that fits within the limit
  size_t allocations, refusals;
  size_t limit, page;
  size_t blocks;
};

// Every method may be called from any thread.
class Arena {
 public:
  explicit Arena(std::unique_ptr<Backing> backing);
  ~Arena();

  // Returns 0 if the block doesn't fit, or if the live bytes would rise above `ceiling`. It never
  // waits for a free.
  size_t Allocate(size_t size, Stream stream = nullptr, size_t ceiling = kUnlimited);
  // Commits the pages that such a block would take, and leaves them idle.
  bool Reserve(size_t size);
  // These three fail for an address at which no block starts.
  bool Free(size_t address);
  bool UseOn(size_t address, Stream stream);
  bool Find(size_t address, size_t* size, std::vector<Stream>* streams) const;
  // Moves the blocks of a stream that has finished for good to the default one.
  void ForgetStream(Stream stream);
  bool Owns(size_t address) const { return address - addresses_.start < addresses_.size; }

  // Returns false, and changes nothing, if live blocks hold more than that.
  bool SetLimit(size_t bytes);
  void Trim();
  Stats GetStats() const;
  std::vector<Block> LargestBlocks(size_t count) const;
  // What the arena holds and what the system has left, whatever the limit. Slower than GetStats.
  size_t Obtainable() const;
  const std::string& name() const { return backing_->name; }
  const char* Ulimit() const { return backing_->Ulimit(); }
  // The limit where none was set.
  size_t available() const { return RoundDown(backing_->available, backing_->page); }
  // Whether this is a fork's child and the memory is still the parent's, which it leaves alone.
  bool IsParents() const { return is_parents_; }

  // A watch keeps the most bytes that have been live since it was opened.
  size_t OpenWatch();
  size_t ReadWatch(size_t id, bool close);
  // Between these two calls, lists each block as it is allocated, and again as it is freed.
  void StartTrace();
  std::vector<Range> EndTrace();

  // Turns journalling on or off. When it starts, the journal is told of all live blocks.
  void SetJournalled(uint32_t number, bool is_journalled);
  uint32_t number() const { return number_; }
  // Call it only for a refusal that the caller didn't expect.
  void JournalRefusal(size_t size) const;
  void JournalInUse() const;

 private:
  size_t Place(size_t size);
  void Vacate(Range block);
  size_t Hold(RangeIndex& holes, Range hole, Range block);
  size_t TakeFromHeldPage(size_t size);
  void Note(Kind kind, Range block);
  void Journal(Kind kind, Range range) const;

  const std::unique_ptr<Backing> backing_;
  const Range addresses_;
  const size_t first_large_;  // address

  RangeIndex small_holes_, large_holes_;
  Pages pages_;
  BlockTable blocks_;
  std::unordered_multimap<size_t, Stream> other_streams_;  // of blocks, by address
  Stats stats_{};

  std::map<size_t, size_t> watches_;
  size_t next_watch_ = 0;
  std::optional<std::vector<Range>> trace_;
  uint32_t number_ = 0;
  bool is_journalled_ = false;

  bool is_parents_ = false;
  mutable ForkSafeMutex mutex_{[this] { is_parents_ = !backing_->Inherit(); }};
};

}  // namespace shoehorn
