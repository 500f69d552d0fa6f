#include "tape.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <utility>

namespace shoehorn {

Tape::Tape(std::string folder, size_t segment_events)
    : folder_(std::move(folder)), segment_events_(segment_events) {}

Tape::~Tape() { EndSegment(); }

std::string Tape::PathOf(size_t segment) const {
  return folder_ + "/events-" + std::to_string(segment) + ".bin";
}

void Tape::StartSegment(uint64_t time, const std::vector<Event>& live) {
  EndSegment();
  if (segments_.size() >= kMostSegments) DeleteOne();
  size_t segment = segments_.empty() ? 0 : *segments_.rbegin() + 1;
  // However many blocks are live, repeating them is a small part of the work.
  size_t capacity = std::max(segment_events_, 4 * (live.size() + 1));
  size_t bytes = capacity * sizeof(Event);

  file_ = os::CreateNew(PathOf(segment));
  // A write to a mapping without disk space behind it would raise a signal.
  error_ = file_ == os::kNoFile ? errno : os::TakeRoom(file_, {0, bytes});
  if (error_) return;
  void* mapping = os::Map(file_, bytes);
  if (!mapping) {
    error_ = errno;
    return;
  }
  events_ = static_cast<Event*>(mapping);
  capacity_ = capacity;
  segments_.insert(segment);
  Write({time, 0, 0, live.size(), 0, 0, 0, Kind::kSegment});
  for (const Event& event : live) Write(event);
}

void Tape::Write(const Event& event) {
  if (error_) return;
  // The kind comes last, so that a kill leaves no half-written event.
  Event unwritten = event;
  unwritten.kind = Kind::kUnwritten;
  events_[used_] = unwritten;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  events_[used_++].kind = event.kind;
}

void Tape::NoteLive(uint32_t memory, size_t bytes) {
  Peak& peak = peaks_[memory];
  if (!error_ && bytes > peak.bytes) peak = {bytes, *segments_.rbegin()};
}

void Tape::EndSegment() {
  if (events_) os::Unmap(std::exchange(events_, nullptr), capacity_ * sizeof(Event));
  if (file_ != os::kNoFile) {
    // If this fails, the rest stays unwritten, as it does after a kill.
    os::Truncate(file_, used_ * sizeof(Event));
    os::Close(std::exchange(file_, os::kNoFile));
  }
  used_ = capacity_ = 0;
}

// Deletes the segment that leaves the shortest gap, so that the rest cover the whole run.
void Tape::DeleteOne() {
  std::vector<size_t> kept(segments_.begin(), segments_.end());
  size_t chosen = 0, shortest = SIZE_MAX;
  for (size_t index = 1; index + 1 < kept.size(); ++index) {
    auto is_here = [&](auto& peak) { return peak.second.segment == kept[index]; };
    size_t gap = kept[index + 1] - kept[index - 1];
    if (gap < shortest && std::none_of(peaks_.begin(), peaks_.end(), is_here)) {
      shortest = gap;
      chosen = kept[index];
    }
  }
  os::Delete(PathOf(chosen));
  segments_.erase(chosen);
}

}  // namespace shoehorn
