#include "arena.h"

#include <algorithm>
#include <atomic>

namespace shoehorn {
namespace {

thread_local size_t own_ceiling = kUnlimited;
std::atomic<size_t> workers_ceiling = kUnlimited;
std::atomic<Arena::ThreadTest> is_users_thread = nullptr;

size_t Ceiling() {
  size_t shared = workers_ceiling;
  return shared == kUnlimited || is_users_thread.load()() ? own_ceiling : shared;
}

size_t Padded(size_t size) { return RoundUp(std::max(size, size_t{1}), kAlignment); }

// The parts of `range` that are in the index.
std::vector<Range> Overlaps(const RangeIndex& index, Range range) {
  std::vector<Range> parts;
  for (size_t at = range.start; at < range.end();) {
    auto member = index.From(at);
    if (!member || member->start >= range.end()) break;
    size_t start = std::max(at, member->start);
    at = std::min(member->end(), range.end());
    parts.push_back({start, at - start});
  }
  return parts;
}

// The parts of `range` that aren't.
std::vector<Range> Gaps(const RangeIndex& index, Range range) {
  std::vector<Range> gaps;
  size_t at = range.start;
  for (Range part : Overlaps(index, range)) {
    if (part.start > at) gaps.push_back({at, part.start - at});
    at = part.end();
  }
  if (at < range.end()) gaps.push_back({at, range.end() - at});
  return gaps;
}

}  // namespace

Arena::Arena(std::unique_ptr<Backing> backing)
    : backing_(std::move(backing)), addresses_(backing_->addresses) {
  holes_.Add(addresses_);
  uncommitted_.Add(addresses_);
  stats_.page = backing_->page;
  SetLimit(kUnlimited);
}

size_t Arena::Allocate(size_t size) {
  std::lock_guard lock(mutex_);
  bool expecting = expecting_ == std::this_thread::get_id();
  auto expected = expected_.end();
  if (expecting) {
    expected = std::find_if(expected_.begin(), expected_.end(),
                            [&](Range block) { return block.size == size; });
  }
  bool is_expected = expected != expected_.end();

  size_t address = 0;
  if (size <= stats_.limit && stats_.live + size <= Ceiling()) {
    size_t padded = Padded(size);
    if (is_expected && leased_holes_.Contains({expected->start, padded})) {
      address = Take(leased_holes_, {expected->start, padded});
    } else if (auto hole = holes_.FirstFit(padded)) {
      address = Take(holes_, {hole->start, padded});
    }
  }
  if (!address) {
    // XLA asks again after a refusal, so the expectation stands.
    ++stats_.refusals;
    return 0;
  }

  if (is_expected) {
    stats_.misplaced += expected->start && address != expected->start;
    expected_.erase(expected);
  }
  if (expecting) granted_.push_back({address, size});
  sizes_.emplace(address, size);
  ++stats_.allocations;
  stats_.live += size;
  NoteLive();
  return address;
}

bool Arena::Free(size_t address) {
  std::lock_guard lock(mutex_);
  auto found = sizes_.extract(address);
  if (!found) return false;
  Range block{address, Padded(found.mapped())};
  (leases_.Contains(block) ? leased_holes_ : holes_).Add(block);
  stats_.live -= found.mapped();
  NoteLive();
  return true;
}

size_t Arena::Take(RangeIndex& holes, Range block) {
  // Out of the holes first, or making room for the block could take its own pages away.
  holes.Remove(block);
  if (Commit(block)) return block.start;
  holes.Add(block);
  return 0;
}

bool Arena::Commit(Range block) {
  size_t start = RoundDown(block.start, stats_.page);
  auto missing = Overlaps(uncommitted_, {start, RoundUp(block.end(), stats_.page) - start});
  size_t total = stats_.reserved;
  for (Range pages : missing) total += pages.size;
  if (total > stats_.limit) {
    if (Held() > stats_.limit) return false;
    if (Reclaim(total - stats_.limit) < total - stats_.limit) return false;
  }
  for (Range pages : missing) {
    // The system can run out before the limit does.
    if (!backing_->Commit(pages) && !(Reclaim(kUnlimited) && backing_->Commit(pages))) return false;
    uncommitted_.Remove(pages);
    stats_.reserved += pages.size;
  }
  return true;
}

// Decommits pages that lie in holes, those of a lease last. Returns how many bytes that was.
size_t Arena::Reclaim(size_t wanted) {
  size_t reclaimed = 0;
  for (const RangeIndex* holes : {&holes_, &leased_holes_}) {
    for (Range hole : Overlaps(*holes, addresses_)) {
      for (Range pages : Gaps(uncommitted_, PagesWithin(hole))) {
        if (reclaimed == wanted) return reclaimed;
        if (!reclaimed) backing_->Settle();
        size_t size = std::min(pages.size, wanted - reclaimed);
        // From the end, since first fit comes back to the start of a hole.
        pages = {pages.end() - size, size};
        backing_->Decommit(pages);
        uncommitted_.Add(pages);
        stats_.reserved -= size;
        reclaimed += size;
      }
    }
  }
  return reclaimed;
}

size_t Arena::Held() const {
  size_t held = addresses_.size;
  for (const RangeIndex* holes : {&holes_, &leased_holes_}) {
    for (Range hole : Overlaps(*holes, addresses_)) held -= PagesWithin(hole).size;
  }
  return held;
}

Range Arena::PagesWithin(Range range) const {
  size_t start = RoundUp(range.start, stats_.page), end = RoundDown(range.end(), stats_.page);
  return {start, end > start ? end - start : 0};
}

bool Arena::SetLimit(size_t bytes) {
  std::lock_guard lock(mutex_);
  size_t limit = RoundDown(std::min(bytes, backing_->available), stats_.page);
  if (Held() > limit) return false;
  stats_.limit = limit;
  if (stats_.reserved > limit) Reclaim(stats_.reserved - limit);
  return true;
}

void Arena::Trim() {
  std::lock_guard lock(mutex_);
  Reclaim(kUnlimited);
}

Stats Arena::GetStats() const {
  std::lock_guard lock(mutex_);
  Stats stats = stats_;
  stats.held = Held();
  stats.largest_free = std::min(holes_.Largest(), stats.limit - std::min(stats.held, stats.limit));
  return stats;
}

size_t Arena::Obtainable() const {
  std::lock_guard lock(mutex_);
  return stats_.reserved + backing_->Spare();
}

size_t Arena::Lease(size_t size, bool from_top) {
  std::lock_guard lock(mutex_);
  if (size > addresses_.size) return 0;
  // Whole pages, so that each page is either in a lease or outside all of them.
  size = RoundUp(Padded(size), stats_.page);
  size_t enough = size + 2 * stats_.page;
  auto hole = from_top ? holes_.LastFit(enough) : holes_.FirstFit(size);
  if (hole && PagesWithin(*hole).size < size) hole = holes_.FirstFit(enough);
  if (!hole) return 0;
  Range pages = PagesWithin(*hole);
  Range lease{from_top ? pages.end() - size : pages.start, size};
  holes_.Remove(lease);
  leases_.Add(lease);
  leased_holes_.Add(lease);
  return lease.start;
}

void Arena::EndLeases() {
  std::lock_guard lock(mutex_);
  for (Range hole : Overlaps(leased_holes_, addresses_)) holes_.Add(hole);
  leases_ = {};
  leased_holes_ = {};
  expecting_ = {};
}

void Arena::Expect(std::vector<Range> blocks) {
  std::lock_guard lock(mutex_);
  expecting_ = std::this_thread::get_id();
  expected_ = std::move(blocks);
  granted_.clear();
}

std::vector<Range> Arena::Granted() const {
  std::lock_guard lock(mutex_);
  return granted_;
}

size_t Arena::OpenWatch() {
  std::lock_guard lock(mutex_);
  watches_[next_watch_].Note(stats_.live);
  return next_watch_++;
}

Watch Arena::ReadWatch(size_t id, bool close) {
  std::lock_guard lock(mutex_);
  Watch watch = watches_[id];
  if (close) watches_.erase(id);
  return watch;
}

void Arena::NoteLive() {
  stats_.peak = std::max(stats_.peak, stats_.live);
  for (auto& [id, watch] : watches_) watch.Note(stats_.live);
}

void Arena::SetCeiling(size_t own, size_t workers, ThreadTest is_users) {
  own_ceiling = own;
  is_users_thread = is_users;
  workers_ceiling = workers;
}

}  // namespace shoehorn
