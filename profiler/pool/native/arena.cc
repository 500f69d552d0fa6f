#include "arena.h"

#include "journal.h"

namespace shoehorn {
namespace {

size_t Padded(size_t size) { return RoundUp(std::max(size, size_t{1}), kAlignment); }

}  // namespace

Arena::Arena(std::unique_ptr<Backing> backing)
    : backing_(std::move(backing)),
      addresses_(backing_->addresses),
      // A file must stay short, since not every file system can leave gaps in one.
      first_large_(addresses_.start + (backing_->memory == Memory::kFile
                                           ? 0
                                           : RoundDown(addresses_.size / 8, backing_->page))),
      pages_(*backing_) {
  {
    std::lock_guard lock(mutex_);
    if (size_t small = first_large_ - addresses_.start) small_holes_.Add({addresses_.start, small});
    large_holes_.Add({first_large_, addresses_.end() - first_large_});
  }
  journal::Add(*this);
}

Arena::~Arena() { journal::Remove(*this); }

size_t Arena::Allocate(size_t size, Stream stream, size_t ceiling) {
  std::lock_guard lock(mutex_);
  bool may_fit = size <= pages_.limit() && stats_.live + size <= ceiling && !is_parents_;
  size_t address = may_fit ? Place(Padded(size)) : 0;
  if (!address) {
    ++stats_.refusals;
    return 0;
  }
  backing_->Acquire({address, Padded(size)}, stream);
  blocks_.Add({address, size, stream});
  ++stats_.allocations;
  stats_.live += size;
  Note(Kind::kAllocate, {address, size});
  return address;
}

bool Arena::Reserve(size_t size) {
  std::lock_guard lock(mutex_);
  size_t address = size <= pages_.limit() && !is_parents_ ? Place(Padded(size)) : 0;
  if (address) Vacate({address, Padded(size)});
  return address;
}

void Arena::Vacate(Range block) {
  Range hole = (block.start < first_large_ ? small_holes_ : large_holes_).Add(block);
  pages_.Release(Intersection(pages_.Within(hole), pages_.TouchedBy(block)));
}

size_t Arena::Place(size_t size) {
  bool is_small = size < kLeastLargeBlock;
  auto hole = is_small ? small_holes_.TakeFirstFit(size) : std::nullopt;
  RangeIndex& holes = hole ? small_holes_ : large_holes_;
  if (!hole) hole = holes.TakeFirstFit(size);
  size_t address = hole ? Hold(holes, *hole, {hole->start, size}) : 0;
  return address || size >= backing_->page ? address : TakeFromHeldPage(size);
}

// Holds the pages of a block that was just cut from a hole, or else puts the block back.
size_t Arena::Hold(RangeIndex& holes, Range hole, Range block) {
  if (pages_.Hold(Intersection(pages_.Within(hole), pages_.TouchedBy(block)))) return block.start;
  holes.Add(block);
  return 0;
}

// The last resort, in linear time: the part of a hole that shares a page with a live block.
size_t Arena::TakeFromHeldPage(size_t size) {
  for (RangeIndex* holes : {&small_holes_, &large_holes_}) {
    for (Range hole : holes->Overlaps(addresses_)) {
      if (hole.size < size) continue;
      for (Range block : {Range{hole.start, size}, Range{hole.end() - size, size}}) {
        if (Intersection(pages_.Within(hole), block).size) continue;
        holes->Remove(block);
        return block.start;
      }
    }
  }
  return 0;
}

bool Arena::Free(size_t address) {
  std::lock_guard lock(mutex_);
  auto found = blocks_.Take(address);
  if (!found) return false;
  Range block{address, Padded(found->size)};
  if (!is_parents_) backing_->Release(block, found->stream);
  while (!other_streams_.empty()) {
    auto other = other_streams_.extract(address);
    if (!other) break;
    if (!is_parents_) backing_->Release(block, other.mapped());
  }
  Vacate(block);
  stats_.live -= found->size;
  Note(Kind::kFree, {address, found->size});
  return true;
}

bool Arena::UseOn(size_t address, Stream stream) {
  std::lock_guard lock(mutex_);
  auto block = blocks_.Find(address);
  if (!block) return false;
  auto [first, end] = other_streams_.equal_range(address);
  auto is_same = [&](auto& other) { return other.second == stream; };
  if (stream != block->stream && std::none_of(first, end, is_same)) {
    other_streams_.emplace(address, stream);
  }
  return true;
}

bool Arena::Find(size_t address, size_t* size, std::vector<Stream>* streams) const {
  std::lock_guard lock(mutex_);
  auto block = blocks_.Find(address);
  if (!block) return false;
  *size = block->size;
  *streams = {block->stream};
  for (auto [other, end] = other_streams_.equal_range(address); other != end; ++other) {
    streams->push_back(other->second);
  }
  return true;
}

void Arena::ForgetStream(Stream stream) {
  std::lock_guard lock(mutex_);
  blocks_.Replace(stream, nullptr);
  for (auto& [address, other] : other_streams_) {
    if (other == stream) other = nullptr;
  }
}

bool Arena::SetLimit(size_t bytes) {
  std::lock_guard lock(mutex_);
  if (is_parents_ || !pages_.SetLimit(bytes)) return false;
  Journal(Kind::kLimit, {0, pages_.limit() < available() ? pages_.limit() : 0});
  Journal(Kind::kReserved, {0, pages_.reserved()});
  return true;
}

void Arena::Trim() {
  std::lock_guard lock(mutex_);
  if (!is_parents_) pages_.Reclaim(kUnlimited);
  Journal(Kind::kReserved, {0, pages_.reserved()});
}

Stats Arena::GetStats() const {
  std::lock_guard lock(mutex_);
  Stats stats = stats_;
  stats.reserved = pages_.reserved();
  stats.held = pages_.held();
  stats.limit = pages_.limit();
  stats.largest_free = std::min(large_holes_.Largest(), stats.limit - stats.held);
  stats.page = backing_->page;
  stats.blocks = blocks_.size();
  return stats;
}

std::vector<Block> Arena::LargestBlocks(size_t count) const {
  std::lock_guard lock(mutex_);
  return blocks_.Largest(count);
}

size_t Arena::Obtainable() const {
  std::lock_guard lock(mutex_);
  return pages_.reserved() + (is_parents_ ? 0 : backing_->Spare());
}

size_t Arena::OpenWatch() {
  std::lock_guard lock(mutex_);
  watches_[next_watch_] = stats_.live;
  return next_watch_++;
}

size_t Arena::ReadWatch(size_t id, bool close) {
  std::lock_guard lock(mutex_);
  size_t peak = watches_[id];
  if (close) watches_.erase(id);
  return peak;
}

void Arena::StartTrace() {
  std::lock_guard lock(mutex_);
  trace_.emplace();
}

std::vector<Range> Arena::EndTrace() {
  std::lock_guard lock(mutex_);
  return std::exchange(trace_, std::nullopt).value_or(std::vector<Range>());
}

void Arena::SetJournalled(uint32_t number, bool is_journalled) {
  std::lock_guard lock(mutex_);
  if (!number_) number_ = number;
  is_journalled_ = is_journalled && !is_parents_;
  if (!is_journalled_) return;
  auto memory = uint32_t(backing_->memory), gpu = uint32_t(backing_->gpu);
  journal::Note({0, 0, addresses_.start, addresses_.size, memory, gpu, number_, Kind::kTier});
  Journal(Kind::kLimit, {0, pages_.limit() < available() ? pages_.limit() : 0});
  Journal(Kind::kReserved, {0, pages_.reserved()});
  for (const Block& block : blocks_.Largest(SIZE_MAX)) {
    Journal(Kind::kCarry, {block.address, block.size});
  }
}

void Arena::JournalRefusal(size_t size) const {
  size_t obtainable = Obtainable();
  std::lock_guard lock(mutex_);
  Journal(Kind::kRefuse, {std::min(obtainable, pages_.limit()), size});
}

void Arena::JournalInUse() const {
  size_t in_use = is_parents_ ? 0 : backing_->InUse();
  std::lock_guard lock(mutex_);
  if (in_use) Journal(Kind::kInUse, {pages_.reserved(), in_use});
}

void Arena::Journal(Kind kind, Range range) const {
  if (is_journalled_) journal::Note({0, 0, range.start, range.size, 0, 0, number_, kind});
}

void Arena::Note(Kind kind, Range block) {
  stats_.peak = std::max(stats_.peak, stats_.live);
  for (auto& [id, peak] : watches_) peak = std::max(peak, stats_.live);
  if (trace_) trace_->push_back(block);
  if (!is_journalled_) return;
  if (kind == Kind::kAllocate) Journal(Kind::kReserved, {0, pages_.reserved()});
  Journal(kind, block);
}

}  // namespace shoehorn
