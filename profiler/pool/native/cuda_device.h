// One GPU: its arena, the pinned arena below it, and the streams that copy between the two.
#pragma once

#include "arena.h"
#include "cuda_driver.h"

namespace shoehorn::cuda {

class Device {
 public:
  // Returns null if the driver can't reserve addresses.
  static Device* Open(int ordinal, Handle compute_stream);

  // The copy starts after all that is on the compute stream now. The host doesn't wait.
  Result StartCopy(bool to_host, size_t device_address, size_t host_address, size_t size,
                   Handle* ticket);
  // What goes on the compute stream from now on runs after the copy. Uses the ticket up.
  Result Fence(Handle ticket);
  // The host waits for the compute stream and for all copies.
  Result Synchronize();

  Arena memory, pinned;

 private:
  Device(Handle compute_stream, std::unique_ptr<Backing> on_device, std::unique_ptr<Backing> on_host);

  Handle compute_;
  Handle lanes_[2] = {};  // to the device and to the host, so that both can run at once
};

}  // namespace shoehorn::cuda
