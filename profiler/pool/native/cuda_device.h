// One GPU: its tier, its pinned tier on the host, and the streams that copy between the two.
#pragma once

#include <atomic>

#include "cuda_backing.h"
#include "cuda_waits.h"
#include "tier.h"

namespace shoehorn::cuda {

// `count` runs of `size` bytes, `stride` apart on the host and end to end on the device.
struct Strided {
  size_t address, size, count, stride;
};

class Device {
 public:
  static constexpr int kMost = 64;

  // Opens it the first time, in its primary context. Returns null, through Fail, if it can't.
  static Device* Open(int ordinal);
  // Null until it has been opened.
  static Device* Find(int ordinal);
  // The device in whose memory the address lies, or null.
  static Device* Owner(size_t address);

  // Both copy between any addresses that the GPU or the host can reach.
  Result Copy(size_t to, size_t from, size_t size, Handle stream);
  Result CopyNow(size_t to, size_t from, size_t size);
  // What goes on `later` from now on runs after all that is on `earlier` now.
  Result Order(Handle earlier, Handle later);
  Result Synchronize(Handle stream);
  void SetLasts(Handle stream, bool lasts);

  // The copy starts after all that is on the stream now. The host doesn't wait.
  Result StartCopy(Handle stream, bool to_host, size_t device_address, Strided on_host,
                   Handle* ticket);
  // What goes on the stream from now on runs after the copy. Uses the ticket up. The journal notes
  // the wait for that row of the step's plan.
  Result Fence(Handle stream, Handle ticket, uint64_t row);
  // The host waits for the compute stream and for all copies.
  Result Synchronize();
  // The journal gets the time of every fence so far.
  void FinishWaits();

  std::atomic<Handle> compute = nullptr;  // XLA's stream, while it has one

 private:
  Device(Handle context, std::unique_ptr<CudaBacking> on_device,
         std::unique_ptr<CudaBacking> on_host);

  const Handle context_;
  CudaBacking &on_device_, &on_host_;
  Handle copy_streams_[2] = {};  // copy streams to the device and to the host, which run at once
  Handle blocking_stream_ = nullptr;  // the stream of CopyNow
  WaitTimer waits_;

 public:
  Tier memory, pinned;
};

}  // namespace shoehorn::cuda
