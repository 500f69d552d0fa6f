// CUDA's errors are passed over here. They stick, so the stream's owner gets them at its next call.
#include "cuda_order.h"

namespace shoehorn::cuda {
namespace {

const Handle kLegacyStream = reinterpret_cast<Handle>(1);
const Handle kPerThreadStream = reinterpret_cast<Handle>(2);

// The legacy stream waits for each thread's default stream, and they for it. So it stands in for
// them, which only their own threads can name.
Handle Named(Handle stream) {
  return !stream || stream == kPerThreadStream ? kLegacyStream : stream;
}

}  // namespace

void StreamOrder::Release(Range block, Handle stream) {
  std::lock_guard lock(mutex_);
  Tracked& tracked = *Find(Named(stream), true);
  tracked.freed.Erase(block);
  tracked.freed.Add(block);
  tracked.is_recorded = false;
  if (!tracked.lasting) Record(tracked, stream);
}

void StreamOrder::Acquire(Range block, Handle stream) {
  std::lock_guard lock(mutex_);
  // Two threads' default streams don't wait for each other.
  Tracked* own = stream == kPerThreadStream ? nullptr : Find(Named(stream), false);
  for (Tracked& tracked : streams_) {
    if (!tracked.freed.Erase(block) || &tracked == own) continue;
    InContext in(context_);
    driver().StreamWaitEvent(stream, EventOf(tracked), 0);
  }
}

void StreamOrder::AcquireOnHost(Range block) {
  std::lock_guard lock(mutex_);
  for (Tracked& tracked : streams_) {
    if (!tracked.freed.Erase(block)) continue;
    driver().EventSynchronize(EventOf(tracked));
    tracked.freed.Clear();
  }
}

void StreamOrder::Settle() {
  std::lock_guard lock(mutex_);
  for (Tracked& tracked : streams_) {
    if (tracked.freed.empty()) continue;
    driver().EventSynchronize(EventOf(tracked));
    tracked.freed.Clear();
  }
}

void StreamOrder::SetLasts(Handle stream, bool lasts) {
  if (Named(stream) == kLegacyStream) return;
  std::lock_guard lock(mutex_);
  for (Tracked& tracked : streams_) {
    if (tracked.lasting != stream) continue;
    EventOf(tracked);
    tracked.lasting = nullptr;
  }
  if (lasts) Find(stream, true)->lasting = stream;
}

StreamOrder::Tracked* StreamOrder::Find(Handle stream, bool create) {
  for (Tracked& tracked : streams_) {
    if (tracked.lasting == stream) return &tracked;
  }
  bool is_default = stream == kLegacyStream;
  unsigned long long id = 0;
  if (!is_default) {
    driver().StreamGetId(stream, &id);
    for (Tracked& tracked : streams_) {
      if (tracked.id == id && tracked.lasting != kLegacyStream) return &tracked;
    }
  }
  if (!create) return nullptr;

  InContext in(context_);
  DropFinishedStreams();
  Tracked& tracked = streams_.emplace_back();
  tracked.id = id;
  tracked.lasting = is_default ? stream : nullptr;
  driver().EventCreate(&tracked.event, kUntimed);
  return &tracked;
}

void StreamOrder::Record(Tracked& tracked, Handle stream) {
  InContext in(context_);
  driver().EventRecord(tracked.event, stream);
  tracked.is_recorded = true;
}

Handle StreamOrder::EventOf(Tracked& tracked) {
  if (!tracked.is_recorded) Record(tracked, tracked.lasting);
  return tracked.event;
}

// A program that makes a stream for each task would otherwise pile up lanes.
void StreamOrder::DropFinishedStreams() {
  streams_.remove_if([](const Tracked& tracked) {
    bool is_finished = !tracked.lasting && driver().EventQuery(tracked.event) == kSuccess;
    if (is_finished) driver().EventDestroy(tracked.event);
    return is_finished;
  });
}

}  // namespace shoehorn::cuda
