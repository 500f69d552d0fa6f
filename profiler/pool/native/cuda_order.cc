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
  Lane& lane = *Find(Named(stream), true);
  lane.freed.Erase(block);
  lane.freed.Add(block);
  lane.is_recorded = false;
  if (!lane.lasting) Record(lane, stream);
}

void StreamOrder::Acquire(Range block, Handle stream) {
  std::lock_guard lock(mutex_);
  // Two threads' default streams don't wait for each other.
  Lane* own = stream == kPerThreadStream ? nullptr : Find(Named(stream), false);
  for (Lane& lane : lanes_) {
    if (!lane.freed.Erase(block) || &lane == own) continue;
    InContext in(context_);
    driver().StreamWaitEvent(stream, EventOf(lane), 0);
  }
}

void StreamOrder::AcquireOnHost(Range block) {
  std::lock_guard lock(mutex_);
  for (Lane& lane : lanes_) {
    if (!lane.freed.Erase(block)) continue;
    driver().EventSynchronize(EventOf(lane));
    lane.freed.Clear();
  }
}

void StreamOrder::Settle() {
  std::lock_guard lock(mutex_);
  for (Lane& lane : lanes_) {
    if (lane.freed.empty()) continue;
    driver().EventSynchronize(EventOf(lane));
    lane.freed.Clear();
  }
}

void StreamOrder::SetLasts(Handle stream, bool lasts) {
  if (Named(stream) == kLegacyStream) return;
  std::lock_guard lock(mutex_);
  for (Lane& lane : lanes_) {
    if (lane.lasting != stream) continue;
    EventOf(lane);
    lane.lasting = nullptr;
  }
  if (lasts) Find(stream, true)->lasting = stream;
}

StreamOrder::Lane* StreamOrder::Find(Handle stream, bool create) {
  for (Lane& lane : lanes_) {
    if (lane.lasting == stream) return &lane;
  }
  bool is_default = stream == kLegacyStream;
  unsigned long long id = 0;
  if (!is_default) {
    driver().StreamGetId(stream, &id);
    for (Lane& lane : lanes_) {
      if (lane.id == id && lane.lasting != kLegacyStream) return &lane;
    }
  }
  if (!create) return nullptr;

  InContext in(context_);
  DropFinishedLanes();
  Lane& lane = lanes_.emplace_back();
  lane.id = id;
  lane.lasting = is_default ? stream : nullptr;
  driver().EventCreate(&lane.event, kUntimed);
  return &lane;
}

void StreamOrder::Record(Lane& lane, Handle stream) {
  InContext in(context_);
  driver().EventRecord(lane.event, stream);
  lane.is_recorded = true;
}

Handle StreamOrder::EventOf(Lane& lane) {
  if (!lane.is_recorded) Record(lane, lane.lasting);
  return lane.event;
}

// Programs that make a stream for each task would pile them up.
void StreamOrder::DropFinishedLanes() {
  lanes_.remove_if([](const Lane& lane) {
    bool is_finished = !lane.lasting && driver().EventQuery(lane.event) == kSuccess;
    if (is_finished) driver().EventDestroy(lane.event);
    return is_finished;
  });
}

}  // namespace shoehorn::cuda
