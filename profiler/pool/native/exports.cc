// What `_library.py` calls through ctypes beside `shoehorn.h`. Nothing here takes the GIL.
#include "cpu_seam.h"
#include "cuda_device.h"
#include "cuda_seam.h"
#include "export.h"
#include "journal.h"
#include "placement.h"
#include "stacking.h"
#include "xla_requests.h"

using namespace shoehorn;

// Beside the process's own, so that a test starts from nothing. It is never closed.
EXPORT Tier* shoehorn_new_host(size_t page) {
  return new Tier(std::make_unique<HostBacking>(page));
}
EXPORT bool shoehorn_owns(Tier* tier, size_t address) { return tier->Owns(address); }
EXPORT int shoehorn_check_own(Tier* tier) { return tier->IsParents() ? FailInChild(*tier) : 0; }
EXPORT void shoehorn_set_ceiling(size_t own, size_t workers, ThreadTest is_users) {
  SetCeiling(own, workers, is_users);
}
EXPORT void shoehorn_details(Tier* tier, Stats* out) { *out = tier->GetStats(); }
EXPORT size_t shoehorn_capacity(Tier* tier) { return tier->available(); }
EXPORT size_t shoehorn_obtainable(Tier* tier) { return tier->Obtainable(); }

EXPORT size_t shoehorn_lease(Tier* tier, size_t size, bool from_top) {
  return tier->Lease(size, from_top);
}
EXPORT void shoehorn_end_leases(Tier* tier) { tier->EndLeases(); }
EXPORT void shoehorn_expect(Tier* tier, const Range* blocks, size_t count, uint32_t site) {
  if (site) journal::Advance(site);
  tier->Expect({blocks, blocks + count});
}
EXPORT void shoehorn_share_expectations(Tier* tier, size_t devices) {
  tier->ShareExpectations(devices);
}
// Returns how many there are, and writes as many as there is room for.
EXPORT size_t shoehorn_granted(Tier* tier, Range* out, size_t room) {
  auto blocks = tier->Granted();
  std::copy_n(blocks.begin(), std::min(room, blocks.size()), out);
  return blocks.size();
}

EXPORT void shoehorn_first_fit(const Lifetime* blocks, size_t count, int64_t border,
                               int64_t* offsets) {
  PlaceFirstFit(blocks, count, border, offsets);
}
EXPORT bool shoehorn_stack(const Lifetime* blocks, size_t count, int64_t border, int64_t top,
                           int64_t effort, int64_t* offsets) {
  return Stack(blocks, count, border, top, effort, offsets);
}

EXPORT size_t shoehorn_open_watch(Tier* tier) { return tier->OpenWatch(); }
EXPORT size_t shoehorn_read_watch(Tier* tier, size_t id, bool close) {
  return tier->ReadWatch(id, close);
}

EXPORT void shoehorn_start_trace(Tier* tier) { tier->StartTrace(); }
EXPORT void shoehorn_end_trace(Tier* tier, void (*receive)(const Range*, size_t)) {
  std::vector<Range> blocks = tier->EndTrace();
  receive(blocks.data(), blocks.size());
}

EXPORT Tape* shoehorn_open_tape(const char* folder, size_t segment_events) {
  return journal::Open(folder, segment_events);
}
EXPORT int shoehorn_close_tape(Tape* tape) {
  for (int ordinal = 0; ordinal < cuda::Device::kMost; ++ordinal) {
    cuda::Device* device = cuda::Device::Find(ordinal);
    if (device && !device->memory.IsParents()) device->FinishWaits();
  }
  return journal::Close(tape);
}
EXPORT uint32_t shoehorn_enter(uint32_t site) { return journal::Enter(site); }
EXPORT void shoehorn_leave(uint32_t call, uint32_t site) { journal::Leave(call, site); }
EXPORT void shoehorn_advance(uint32_t site) { journal::Advance(site); }
EXPORT void shoehorn_note_argument(Tier* tier, size_t address, uint32_t site, size_t argument,
                                   bool is_final) {
  journal::NoteArgument(tier->number(), address, site, argument, is_final);
}
// A wait of no time marks the step as one whose waits are all there.
EXPORT void shoehorn_time_waits(bool times_waits) {
  journal::SetTimesWaits(times_waits);
  if (times_waits) journal::NoteWait(journal::Now(Kind::kWait), 0);
}
// It has just ended.
EXPORT void shoehorn_note_wait(uint64_t nanoseconds) {
  if (!journal::TimesWaits()) return;
  Event wait = journal::Now(Kind::kWait);
  wait.time -= nanoseconds;
  journal::NoteWait(wait, nanoseconds);
}
EXPORT void shoehorn_sample() {
  journal::Sample();
  journal::Note({0, 0, 0, cpu_seam::ScratchPeak(), 0, 0, 0, Kind::kScratch});
}

EXPORT bool shoehorn_hook_cpu(const char* jaxlib, Tier* tier, size_t proof_size) {
  return cpu_seam::Install(jaxlib, tier, proof_size);
}

EXPORT bool shoehorn_hook_cuda(const char* plugin) { return cuda_seam::Install(plugin); }
// Null unless XLA has allocated on that GPU.
EXPORT void* shoehorn_cuda_stream(int ordinal) {
  cuda::Device* device = cuda::Device::Find(ordinal);
  return device ? device->compute.load() : nullptr;
}
EXPORT int shoehorn_cuda_copy(Tier* tier, bool to_host, size_t device_address, size_t host_address,
                              size_t size, cuda::Handle* ticket) {
  cuda::Device* gpu = tier->gpu;
  return gpu->StartCopy(gpu->compute, to_host, device_address, host_address, size, ticket);
}
EXPORT int shoehorn_cuda_fence(Tier* tier, cuda::Handle ticket) {
  return tier->gpu->Fence(tier->gpu->compute, ticket);
}
EXPORT int shoehorn_cuda_synchronize(Tier* tier) { return tier->gpu->Synchronize(); }

EXPORT int shoehorn_file_move(Tier* tier, bool to_file, size_t host_address, size_t offset,
                              size_t size) {
  return MoveInFile(*tier, to_file, host_address, offset, size);
}
