// The memory of a GPU, and pinned memory of the host.
#pragma once

#include "backing.h"
#include "cuda_order.h"

namespace shoehorn::cuda {

class CudaBacking : public Backing {
 public:
  // Both return null if the driver can't reserve the addresses.
  static std::unique_ptr<CudaBacking> OnDevice(Handle context, int ordinal);
  static std::unique_ptr<CudaBacking> Pinned(Handle context, int ordinal);

  void Acquire(Range block, Stream stream) override;
  void Release(Range block, Stream stream) override { order.Release(block, stream); }
  void Settle() override { order.Settle(); }
  // How much of a copy from or to that address the driver takes in one call.
  virtual size_t MostCopiedAt(size_t) const { return SIZE_MAX; }

  StreamOrder order;

 protected:
  CudaBacking(Handle context, bool is_on_host)
      : order(context), context_(context), is_on_host_(is_on_host) {}

  const Handle context_;
  const bool is_on_host_;
};

}  // namespace shoehorn::cuda
