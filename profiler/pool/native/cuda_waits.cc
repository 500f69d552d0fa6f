#include "cuda_waits.h"

#include "journal.h"

namespace shoehorn::cuda {
namespace {

// Two events with nothing between them lie a few microseconds apart.
constexpr float kLeastMilliseconds = 0.02;

}  // namespace

Result WaitTimer::Wait(Handle stream, Handle awaited, uint64_t row) {
  if (!journal::TimesWaits() || driver().EventQuery(awaited) != kNotReady) {
    return driver().StreamWaitEvent(stream, awaited, 0);
  }
  std::lock_guard lock(mutex_);
  while (!pending_.empty() && driver().EventQuery(pending_.front().after) != kNotReady) {
    NoteOldest();
  }
  Pending& timed = pending_.emplace_back(Pending{journal::Now(Kind::kWait)});
  timed.wait.block = row;
  driver().EventCreate(&timed.before, 0);
  driver().EventCreate(&timed.after, 0);
  driver().EventRecord(timed.before, stream);
  Result result = driver().StreamWaitEvent(stream, awaited, 0);
  driver().EventRecord(timed.after, stream);
  return result;
}

void WaitTimer::Finish() {
  std::lock_guard lock(mutex_);
  while (!pending_.empty()) {
    driver().EventSynchronize(pending_.front().after);
    NoteOldest();
  }
}

void WaitTimer::NoteOldest() {
  Pending timed = pending_.front();
  pending_.pop_front();
  float milliseconds = 0;
  driver().EventElapsedTime(&milliseconds, timed.before, timed.after);
  if (milliseconds >= kLeastMilliseconds) journal::NoteWait(timed.wait, milliseconds * 1e6);
  driver().EventDestroy(timed.before);
  driver().EventDestroy(timed.after);
}

}  // namespace shoehorn::cuda
