// Times how long a stream stands still for a copy, without making the host wait for either.
#pragma once

#include <deque>
#include <mutex>

#include "cuda_driver.h"
#include "event.h"

namespace shoehorn::cuda {

// The context must be current for both methods.
class WaitTimer {
 public:
  // As StreamWaitEvent. The journal gets the time later, once the stream has got past it.
  Result Wait(Handle stream, Handle awaited, uint64_t row);
  // Blocks until the stream has got past every timed wait.
  void Finish();

 private:
  struct Pending {
    Event wait;
    Handle before = nullptr, after = nullptr;
  };

  void NoteOldest();

  std::mutex mutex_;
  std::deque<Pending> pending_;
};

}  // namespace shoehorn::cuda
