#include "cuda_backing.h"

namespace shoehorn::cuda {
namespace {

constexpr size_t kRegisteredPage = size_t{16} << 20;
// Kernels and library handles are loaded as a step first runs, outside the pool.
constexpr size_t kLeftToLibraries = size_t{512} << 20;

// Uses CUDA's virtual memory calls, with one allocation for each page, so that any can be freed.
class MappedBacking : public CudaBacking {
 public:
  MappedBacking(Handle context, Location location, size_t bytes)
      : CudaBacking(context, location.type != kOnDevice) {
    available = bytes;
    properties_.location = location;
    access_.push_back({location});
    if (!is_on_host_) driver().DeviceGetAttribute(&is_integrated_, kIntegrated, location.id);
    int devices = 0;
    driver().DeviceGetCount(&devices);
    for (int peer = 0; peer < devices && !is_on_host_; ++peer) {
      int reaches = 0;
      if (peer != location.id) driver().DeviceCanAccessPeer(&reaches, peer, location.id);
      if (reaches) access_.push_back({{kOnDevice, peer}});
    }
  }

  ~MappedBacking() override {
    if (addresses.size) driver().MemAddressFree(addresses.start, addresses.size);
  }

  void Admit(int ordinal) { access_.push_back({{kOnDevice, ordinal}}); }

  bool Reserve() {
    if (driver().MemGetGranularity(&page, &properties_, 0)) return false;
    // Under `ulimit -v`, fewer spare addresses will do.
    for (size_t size : {AddressesFor(available, page), RoundUp(4 * available, page)}) {
      if (driver().MemAddressReserve(&addresses.start, size, page, 0, 0)) continue;
      addresses.size = size;
      return true;
    }
    return false;
  }

  bool Commit(Range pages) override {
    InContext in(context_);
    if (is_on_host_ && pages.size > PinnableBytes()) return false;
    // The driver's figure may count a page cache that it would drop, so only an allocation can say
    // no. Failing page by page would take long, and take the last bytes from other processes.
    if (pages.size > ReportedFree() && !CanCreate(pages.size)) return false;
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
    InContext in(context_);
    for (size_t at = pages.start; at < pages.end(); at += page) driver().MemUnmap(at, page);
  }

  size_t Spare() const override {
    if (is_on_host_) return PinnableBytes();
    InContext in(context_);
    size_t unused = Unused();
    return unused - std::min(unused, kLeftToLibraries);
  }

  size_t InUse() const override {
    InContext in(context_);
    return available - std::min(available, Unused());
  }

 private:
  size_t ReportedFree() const {
    size_t unused = available, total;
    if (!is_on_host_) driver().MemGetInfo(&unused, &total);
    return unused;
  }

  // For plans and reports. Where the GPU shares the host's memory, the kernel has the true figure.
  size_t Unused() const {
    size_t on_host = is_integrated_ ? os::UnusedHostBytes() : 0;
    return std::min(available, std::max(ReportedFree(), on_host));
  }

  bool CanCreate(size_t bytes) {
    size_t allocation;
    if (driver().MemCreate(&allocation, bytes, &properties_, 0)) return false;
    driver().MemRelease(allocation);
    return true;
  }

  bool MapPage(size_t address) {
    size_t allocation;
    if (driver().MemCreate(&allocation, page, &properties_, 0)) return false;
    Result result = driver().MemMap(address, page, 0, allocation, 0);
    // From here on the mapping alone keeps the memory.
    driver().MemRelease(allocation);
    return result == kSuccess;
  }

  AllocationProperties properties_;
  std::vector<Access> access_;
  int is_integrated_ = 0;
};

// Pins by registering host pages, for drivers and containers whose virtual memory calls can't.
class RegisteredBacking : public CudaBacking {
 public:
  explicit RegisteredBacking(Handle context) : CudaBacking(context, true), host_(kRegisteredPage) {
    addresses = host_.addresses;
    page = host_.page;
    available = host_.available;
  }

  bool Commit(Range pages) override {
    InContext in(context_);
    if (pages.size > PinnableBytes() || !host_.Commit(pages)) return false;
    for (size_t pinned = 0; pinned < pages.size; pinned += page) {
      if (driver().MemHostRegister(pages.start + pinned, page, 0)) {
        Unregister({pages.start, pinned});
        host_.Decommit(pages);
        return false;
      }
    }
    return true;
  }

  void Decommit(Range pages) override {
    InContext in(context_);
    Unregister(pages);
    host_.Decommit(pages);
  }

  size_t Spare() const override { return std::min(host_.Spare(), PinnableBytes()); }
  const char* Ulimit() const override { return host_.Ulimit(); }

  // The driver knows each page as an allocation of its own.
  size_t MostCopiedAt(size_t address) const override {
    return address - addresses.start < addresses.size ? page - address % page : SIZE_MAX;
  }

 private:
  void Unregister(Range pages) {
    for (size_t at = pages.start; at < pages.end(); at += page) driver().MemHostUnregister(at);
  }

  HostBacking host_;
};

std::unique_ptr<CudaBacking> MappedOnHost(Handle context, int ordinal) {
  int node = 0;
  driver().DeviceGetAttribute(&node, kNearestNumaNode, ordinal);
  Location location{kOnNumaNode, std::max(node, 0)};
  auto backing = std::make_unique<MappedBacking>(context, location, os::HostBytes());
  backing->Admit(ordinal);
  if (!backing->Reserve()) return nullptr;
  Range trial{backing->addresses.start, backing->page};
  if (!backing->Commit(trial)) return nullptr;
  backing->Decommit(trial);
  return backing;
}

}  // namespace

std::unique_ptr<CudaBacking> CudaBacking::OnDevice(Handle context, int ordinal) {
  size_t bytes = 0;
  driver().DeviceTotalMem(&bytes, ordinal);
  auto backing = std::make_unique<MappedBacking>(context, Location{kOnDevice, ordinal}, bytes);
  backing->name = "the memory of GPU " + std::to_string(ordinal);
  backing->memory = Memory::kDevice;
  backing->gpu = ordinal;
  return backing->Reserve() ? std::move(backing) : nullptr;
}

std::unique_ptr<CudaBacking> CudaBacking::Pinned(Handle context, int ordinal) {
  auto backing = MappedOnHost(context, ordinal);
  if (!backing) backing = std::make_unique<RegisteredBacking>(context);
  backing->name = "pinned host memory";
  backing->memory = Memory::kPinned;
  backing->gpu = ordinal;
  return backing->addresses.size ? std::move(backing) : nullptr;
}

void CudaBacking::Acquire(Range block, Stream stream) {
  is_on_host_ && !stream ? order.AcquireOnHost(block) : order.Acquire(block, stream);
}

}  // namespace shoehorn::cuda
