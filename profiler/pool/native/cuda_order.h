// Lets the streams of a GPU reuse each other's blocks without the host waiting.
//
// A block is freed while its stream may still be working on it. The same stream can have those
// bytes again at once. Another one is first made to wait for an event behind that work.
#pragma once

#include <list>
#include <mutex>

#include "cuda_driver.h"
#include "range_index.h"

namespace shoehorn::cuda {

class StreamOrder {
 public:
  explicit StreamOrder(Handle context) : context_(context) {}

  void Release(Range block, Handle stream);
  void Acquire(Range block, Handle stream);
  void AcquireOnHost(Range block);
  void Settle();
  // A stream that may be destroyed gets its event at each free. One that lasts gets it only when
  // another needs it.
  void SetLasts(Handle stream, bool lasts);

 private:
  // One stream, with the ranges that were freed on it.
  struct Tracked {
    unsigned long long id;     // a handle can come back as another stream, and an ID can't
    Handle lasting = nullptr;  // the stream, if it lasts
    Handle event = nullptr;
    bool is_recorded = true;  // whether the event lies behind all work on `freed`
    RangeIndex freed;
  };

  Tracked* Find(Handle stream, bool create);
  void Record(Tracked& tracked, Handle stream);
  Handle EventOf(Tracked& tracked);
  void DropFinishedStreams();

  const Handle context_;
  std::mutex mutex_;
  std::list<Tracked> streams_;
};

}  // namespace shoehorn::cuda
