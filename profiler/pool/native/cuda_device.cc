#include "cuda_device.h"

#include <algorithm>

namespace shoehorn::cuda {
namespace {

constexpr size_t kPinnedPage = size_t{16} << 20;
// Kernels and library handles are loaded as a step first runs, outside the pool.
constexpr size_t kLeftToLibraries = size_t{512} << 20;
constexpr unsigned kNonBlocking = 1, kUntimed = 2;

// Device memory through CUDA's virtual memory calls, one allocation a page so that any can go.
class DeviceBacking : public Backing {
 public:
  DeviceBacking(int ordinal, Handle compute) : compute_(compute) {
    properties_.location.ordinal = ordinal;
    int devices = 0;
    driver().DeviceGetCount(&devices);
    for (int peer = 0; peer < devices; ++peer) {
      int reaches = peer == ordinal;
      if (!reaches) driver().DeviceCanAccessPeer(&reaches, peer, ordinal);
      if (reaches) access_.emplace_back().location.ordinal = peer;
    }
    if (driver().MemGetGranularity(&page, &properties_, 0)) return;
    if (driver().DeviceTotalMem(&available, ordinal)) return;
    size_t start, size = RoundUp(kAddressesPerByte * available, page);
    if (driver().MemAddressReserve(&start, size, page, 0, 0)) return;
    addresses = {start, size};
  }

  bool Commit(Range pages) override {
    InContextOf context(compute_);
    size_t mapped = 0;
    while (mapped < pages.size && MapPage(pages.start + mapped)) mapped += page;
    if (mapped == pages.size &&
        !driver().MemSetAccess(pages.start, pages.size, access_.data(), access_.size())) {
      return true;
    }
    Decommit({pages.start, mapped});
    return false;
  }

  void Decommit(Range pages) override {
    InContextOf context(compute_);
    for (size_t at = pages.start; at < pages.end(); at += page) driver().MemUnmap(at, page);
  }

  void Settle() override { driver().StreamSynchronize(compute_); }

  size_t Spare() const override {
    InContextOf context(compute_);
    size_t free = 0, total;
    driver().MemGetInfo(&free, &total);
    return free - std::min(free, kLeftToLibraries);
  }

 private:
  bool MapPage(size_t address) {
    size_t allocation;
    if (driver().MemCreate(&allocation, page, &properties_, 0)) return false;
    Result result = driver().MemMap(address, page, 0, allocation, 0);
    // From here on the mapping alone keeps the memory.
    driver().MemRelease(allocation);
    return result == kSuccess;
  }

  Handle compute_;
  AllocationProperties properties_;
  std::vector<Access> access_;
};

// Host memory, pinned a page at a time. Pinning is slow, so pages stay until they are trimmed.
class PinnedBacking : public HostBacking {
 public:
  explicit PinnedBacking(Handle compute) : HostBacking(kPinnedPage), compute_(compute) {}

  bool Commit(Range pages) override {
    InContextOf context(compute_);
    for (size_t pinned = 0; pinned < pages.size; pinned += page) {
      if (driver().MemHostRegister(pages.start + pinned, page, 0)) {
        Decommit({pages.start, pinned});
        return false;
      }
    }
    return true;
  }

  void Decommit(Range pages) override {
    InContextOf context(compute_);
    for (size_t at = pages.start; at < pages.end(); at += page) driver().MemHostUnregister(at);
    HostBacking::Decommit(pages);
  }

  // Every copy is fenced before its blocks are freed, so the compute stream covers them all.
  void Settle() override { driver().StreamSynchronize(compute_); }

 private:
  Handle compute_;
};

}  // namespace

Device::Device(Handle compute_stream, std::unique_ptr<Backing> on_device,
               std::unique_ptr<Backing> on_host)
    : memory(std::move(on_device)), pinned(std::move(on_host)), compute_(compute_stream) {}

Device* Device::Open(int ordinal, Handle compute_stream) {
  auto on_device = std::make_unique<DeviceBacking>(ordinal, compute_stream);
  auto on_host = std::make_unique<PinnedBacking>(compute_stream);
  if (!on_device->addresses.size || !on_host->addresses.size) return nullptr;
  return new Device(compute_stream, std::move(on_device), std::move(on_host));
}

Result Device::StartCopy(bool to_host, size_t device_address, size_t host_address, size_t size,
                         Handle* ticket) {
  InContextOf context(compute_);
  Handle& lane = lanes_[to_host];
  Result result = lane ? kSuccess : driver().StreamCreate(&lane, kNonBlocking);
  if (!result) result = driver().EventCreate(ticket, kUntimed);
  if (result) return result;

  result = driver().EventRecord(*ticket, compute_);
  if (!result) result = driver().StreamWaitEvent(lane, *ticket, 0);
  // One copy can't span two pinned pages: the driver knows them as separate allocations.
  for (size_t done = 0; !result && done < size;) {
    size_t host = host_address + done, device = device_address + done;
    size_t part = std::min(size - done, kPinnedPage - host % kPinnedPage);
    result = to_host ? driver().MemcpyDtoHAsync(host, device, part, lane)
                     : driver().MemcpyHtoDAsync(device, host, part, lane);
    done += part;
  }
  if (!result) result = driver().EventRecord(*ticket, lane);
  if (result) {
    driver().StreamSynchronize(lane);
    driver().EventDestroy(*ticket);
  }
  return result;
}

Result Device::Fence(Handle ticket) {
  InContextOf context(compute_);
  Result result = driver().StreamWaitEvent(compute_, ticket, 0);
  driver().EventDestroy(ticket);
  return result;
}

Result Device::Synchronize() {
  Result result = driver().StreamSynchronize(compute_);
  for (Handle lane : lanes_) {
    if (lane && !result) result = driver().StreamSynchronize(lane);
  }
  return result;
}

}  // namespace shoehorn::cuda
