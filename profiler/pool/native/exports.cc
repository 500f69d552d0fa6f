// What `_bindings/library.py` calls through ctypes beside `shoehorn.h`. Nothing here takes the GIL.
#include <cstring>

#include "cpu_hook.h"
#include "cuda_device.h"
#include "cuda_hook.h"
#include "export.h"
#include "journal.h"
#include "xla_requests.h"

using namespace shoehorn;

// A second host tier, so that a test starts from nothing. It is never closed.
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
EXPORT bool shoehorn_reserve(Tier* tier, size_t size) { return tier->Reserve(size); }
EXPORT size_t shoehorn_obtainable(Tier* tier) { return tier->Obtainable(); }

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
EXPORT bool shoehorn_leave(uint32_t call, uint32_t site) { return journal::Leave(call, site); }
EXPORT void shoehorn_note_argument(Tier* tier, size_t address, uint32_t site, size_t argument,
                                   bool is_final) {
  journal::NoteArgument(tier->number(), address, site, argument, is_final);
}
// A wait of no time marks the step as one whose waits are all timed.
EXPORT void shoehorn_time_waits(bool times_waits) {
  journal::SetTimesWaits(times_waits);
  if (times_waits) journal::NoteWait(journal::Now(Kind::kWait), 0);
}
EXPORT void shoehorn_sample() {
  journal::Sample();
  journal::Note({0, 0, 0, cpu_hook::ScratchPeak(), 0, 0, 0, Kind::kScratch});
}

EXPORT bool shoehorn_hook_cpu(const char* jaxlib, Tier* tier, size_t proof_size) {
  return cpu_hook::Install(jaxlib, tier, proof_size);
}

EXPORT bool shoehorn_hook_cuda(const char* plugin) { return cuda_hook::Install(plugin); }

// Copies between ordinary memory and a block in pinned memory or a file, with no work pending.
EXPORT int shoehorn_move(Tier* tier, bool to_tier, void* memory, size_t address, size_t size) {
  if (tier->file) return MoveInFile(*tier, to_tier, size_t(memory), address, size);
  void* block = reinterpret_cast<void*>(address);
  memcpy(to_tier ? block : memory, to_tier ? memory : block, size);
  return 0;
}
