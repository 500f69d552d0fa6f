// Implements `shoehorn.h`, except for the copies.
#include <cerrno>
#include <cstring>

#include "cuda_device.h"
#include "refusal.h"

namespace shoehorn {
namespace {

// Not a string, whose destructor would run while libraries still free blocks as the process exits.
thread_local char last_error[2048];

Tier* OnGpu(int ordinal, Tier cuda::Device::*tier) {
  cuda::Device* device = cuda::Device::Open(ordinal);
  if (!device || !(device->*tier).IsParents()) return device ? &(device->*tier) : nullptr;
  FailInChild(device->*tier);
  return nullptr;
}

}  // namespace

int Fail(int code, std::string text) {
  last_error[text.copy(last_error, sizeof last_error - 1)] = '\0';
  return errno = code;
}

int FailInChild(const Tier& tier) {
  return Fail(EPERM, "This process is a fork, and " + tier.name() +
                         " is its parent's.\nUse the host's tier or a new file here, or start "
                         "the process by spawning it.");
}

int FailForAddress(const Tier& tier, size_t address) {
  return Fail(EINVAL, "No block starts at " + FormatAddress(address) + " in " + tier.name() +
                          (tier.Owns(address) ? ". It was freed already, or lies inside a block."
                                              : ". That address isn't this tier's."));
}

}  // namespace shoehorn

using namespace shoehorn;

int shoehorn_abi_version() { return SHOEHORN_ABI_VERSION; }
const char* shoehorn_last_error() { return last_error; }

Tier* shoehorn_open_device(int gpu) { return OnGpu(gpu, &cuda::Device::memory); }
Tier* shoehorn_open_pinned(int gpu) { return OnGpu(gpu, &cuda::Device::pinned); }

Tier* shoehorn_open_host() {
  // Never destroyed: libraries free blocks after the static destructors have run.
  static std::atomic<Tier*> host;
  if (host) return host;
  auto backing = std::make_unique<HostBacking>(os::PageBytes());
  if (!backing->addresses.size) {
    Fail(ENOMEM, "The pool can't reserve its addresses. " + AddressAdvice());
    return host;
  }
  Tier *none = nullptr, *made = new Tier(std::move(backing));
  if (!host.compare_exchange_strong(none, made)) delete made;
  return host;
}

Tier* shoehorn_open_file(const char* folder) {
  auto backing = std::make_unique<FileBacking>(folder);
  if (!backing->addresses.size) {
    int error = errno;
    Fail(error, "The pool can't make " + backing->name + ": " + strerror(error) + ".");
    return nullptr;
  }
  const FileBacking* file = backing.get();
  Tier* tier = new Tier(std::move(backing));
  tier->file = file;
  return tier;
}

void shoehorn_close(Tier* tier) {
  if (tier && tier->file) delete tier;
}

int shoehorn_is_file_in_ram(Tier* tier) { return tier->file && tier->file->IsInRam(); }

uintptr_t shoehorn_allocate(Tier* tier, size_t size, void* stream) {
  if (size_t address = tier->Allocate(size, stream)) return address;
  tier->JournalRefusal(size);
  tier->IsParents() ? FailInChild(*tier) : Fail(ENOMEM, ExplainRefusal(*tier, size));
  return 0;
}

int shoehorn_free(Tier* tier, uintptr_t block) {
  return tier->Free(block) ? 0 : FailForAddress(*tier, block);
}

int shoehorn_use_on(Tier* tier, uintptr_t block, void* stream) {
  return tier->UseOn(block, stream) ? 0 : FailForAddress(*tier, block);
}

int shoehorn_set_stream_lasts(Tier* tier, void* stream, int lasts) {
  if (tier->IsParents()) return FailInChild(*tier);
  if (tier->gpu) tier->gpu->SetLasts(stream, lasts);
  return 0;
}

int shoehorn_set_limit(Tier* tier, size_t bytes) {
  if (tier->SetLimit(bytes)) return 0;
  if (tier->IsParents()) return FailInChild(*tier);
  return Fail(EINVAL, "Live blocks already hold " + FormatSize(tier->GetStats().held) + " of " +
                          tier->name() + ", which is over the limit of " + FormatSize(bytes) +
                          ". Free them first, or raise the limit.");
}

void shoehorn_trim(Tier* tier) { tier->Trim(); }

shoehorn_stats shoehorn_get_stats(Tier* tier) {
  Stats stats = tier->GetStats();
  return {stats.live, stats.peak, stats.reserved, stats.largest_free, stats.allocations};
}
