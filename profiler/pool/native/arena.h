// The allocator: first fit by address over one backing, under a limit on committed pages.
#pragma once

#include <map>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "backing.h"
#include "range_index.h"
#include "watch.h"

namespace shoehorn {

constexpr size_t kAlignment = 256;
constexpr size_t kUnlimited = SIZE_MAX;

struct Stats {
  size_t live, peak;    // bytes asked for
  size_t reserved;      // committed pages
  size_t held;          // pages that live blocks touch, which no trim can give back
  size_t largest_free;  // the largest request that would be granted now
  size_t allocations, refusals;
  size_t misplaced;  // expected blocks whose address was taken
  size_t limit, page;
};

// Every method may be called from any thread.
class Arena {
 public:
  explicit Arena(std::unique_ptr<Backing> backing);

  // Returns 0 if there is no room. It never waits for a free.
  size_t Allocate(size_t size);
  // Returns false for an address at which no block starts.
  bool Free(size_t address);
  bool Owns(size_t address) const { return address - addresses_.start < addresses_.size; }

  // Returns false, and changes nothing, if live blocks hold more than that.
  bool SetLimit(size_t bytes);
  void Trim();
  Stats GetStats() const;
  // What the arena holds and what the system has left, whatever the limit. Slower than GetStats.
  size_t Obtainable() const;

  // Sets addresses aside for expected blocks: first fit passes over them until EndLeases, which
  // leaves the blocks that are still there alive. Returns 0 if no hole is large enough.
  size_t Lease(size_t size, bool from_top);
  void EndLeases();
  // The calling thread's next request for each of these sizes goes to the address beside it.
  void Expect(std::vector<Range> blocks);
  // The blocks that the same thread got since its Expect, in order.
  std::vector<Range> Granted() const;

  size_t OpenWatch();
  Watch ReadWatch(size_t id, bool close);

  // Refuses, in any arena, what would bring the live bytes above a ceiling: `own` for the calling
  // thread, and `workers` for every thread on which `is_users` returns null.
  using ThreadTest = void* (*)();
  static void SetCeiling(size_t own, size_t workers, ThreadTest is_users);

 private:
  size_t Take(RangeIndex& holes, Range block);
  bool Commit(Range block);
  size_t Reclaim(size_t wanted);
  size_t Held() const;
  Range PagesWithin(Range range) const;
  void NoteLive();

  const std::unique_ptr<Backing> backing_;
  const Range addresses_;
  mutable std::mutex mutex_;

  RangeIndex holes_;  // outside the leases
  RangeIndex leases_, leased_holes_;
  RangeIndex uncommitted_;
  std::unordered_map<size_t, size_t> sizes_;  // of live blocks, by address
  Stats stats_{};

  std::thread::id expecting_;
  std::vector<Range> expected_, granted_;

  std::map<size_t, Watch> watches_;
  size_t next_watch_ = 0;
};

}  // namespace shoehorn
