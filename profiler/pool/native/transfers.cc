// Offload and prefetch, as calls that XLA makes while it runs a program. `_ir/transfers.py` emits
// them. Each run on each device has its own slots, and a slot is a stack of host blocks, so that a
// loop can offload in every iteration and its gradient can take the blocks back in reverse.
#include <map>
#include <mutex>
#include <thread>
#include <tuple>

#include "cuda_device.h"
#include "export.h"
#include "xla_ffi.h"

using namespace shoehorn;

namespace {

enum Move : int64_t { kOffload = 1, kRelease, kPrefetch, kAwait };

struct HostBlock {
  size_t address;
  size_t device_address = 0;  // of the copy in flight
  cuda::Handle ticket = nullptr;
};

struct Slot {
  size_t first_address;  // on the device, of the first value that it took
  Tier* tier;
  std::thread::id launcher = std::this_thread::get_id();
  std::vector<HostBlock> blocks = {};

  void FreeBlocks() {
    for (HostBlock& block : blocks) tier->Free(block.address);
  }
};

struct SlotKey {
  int64_t run, device, number;

  bool operator<(const SlotKey& other) const {
    return std::tie(run, device, number) < std::tie(other.run, other.device, other.number);
  }
};

// The calls on one slot follow each other, so only the table needs a lock.
// It is never destroyed, since XLA's threads may outlive the static destructors.
std::mutex slots_mutex;
auto& slots = *new std::map<SlotKey, Slot>;
std::atomic<Tier*> spill_file;

struct Failure {
  int code = 0;
  std::string text;
};

Failure Internal(std::string text) { return {ffi::NewError::kInternal, std::move(text)}; }

Failure FromCuda(cuda::Result result) {
  return result ? Internal("A copy failed in CUDA: " + cuda::Describe(result) + ".") : Failure{};
}

// Nothing tells us of a run that failed halfway. But it is over once another has its memory. On a
// GPU one thread launches all of a run, so it is also over once that thread opens its slot again.
Slot& OpenSlot(SlotKey key, size_t device_address, Tier* tier) {
  std::lock_guard lock(slots_mutex);
  if (auto found = slots.find(key); found != slots.end()) return found->second;
  for (auto old = slots.begin(); old != slots.end();) {
    const auto& [old_key, slot] = *old;
    bool is_reopened = tier->gpu && slot.tier == tier && old_key.number == key.number &&
                       slot.launcher == std::this_thread::get_id();
    bool is_over = old_key.run != key.run && (is_reopened || slot.first_address == device_address);
    if (is_over) old->second.FreeBlocks();
    old = is_over ? slots.erase(old) : std::next(old);
  }
  return slots.emplace(key, Slot{device_address, tier}).first->second;
}

void CloseSlot(SlotKey key) {
  std::lock_guard lock(slots_mutex);
  slots.extract(key).mapped().FreeBlocks();
}

struct Transfer {
  // The attributes, in the order of their names.
  int64_t bytes, frees, is_optional, move, slot;
  size_t device_address = 0;
  cuda::Handle stream = nullptr;

  Failure Start(Tier& tier, HostBlock& block) const {
    block.device_address = device_address;
    if (tier.gpu) {
      return FromCuda(tier.gpu->StartCopy(stream, move == kOffload, device_address, block.address,
                                          bytes, &block.ticket));
    }
    // A thread of its own would only take a core from the computation.
    int error = MoveInFile(tier, move == kOffload, device_address, block.address, bytes);
    return error ? Internal(shoehorn_last_error()) : Failure{};
  }

  Failure Finish(Tier& tier, HostBlock& block) const {
    Failure failure = FromCuda(tier.gpu ? tier.gpu->Fence(stream, block.ticket) : 0);
    if (failure.code || block.device_address == device_address) return failure;
    return Internal("XLA moved a buffer while Shoehorn was copying it.");
  }

  Failure Perform(Tier& tier, std::vector<HostBlock>& blocks) const {
    if (move == kOffload) {
      size_t address = shoehorn_allocate(&tier, bytes, stream);
      if (!address) return {ffi::NewError::kResourceExhausted, shoehorn_last_error()};
      blocks.push_back({address});
    }
    if (blocks.empty()) {
      return is_optional ? Failure{} : Internal("A value was prefetched, but never offloaded.");
    }
    if (move == kOffload || move == kPrefetch) return Start(tier, blocks.back());
    Failure failure = Finish(tier, blocks.back());
    if (frees) {
      tier.Free(blocks.back().address);
      blocks.pop_back();
    }
    return failure;
  }
};

template <class Answer>
Answer Ask(const ffi::Call& call, ffi::Error* (*function)(ffi::Question<Answer>*)) {
  ffi::Question<Answer> question{{sizeof question, nullptr}, call.context, {}};
  function(&question);
  return question.answer;
}

Failure Handle(const ffi::Call& call, bool on_gpu) {
  auto attribute = [&](int number) {
    return *static_cast<int64_t*>(call.attributes.values[number]->value);
  };
  Transfer transfer{attribute(0), attribute(1), attribute(2), attribute(3), attribute(4)};
  const ffi::Buffers& buffers = transfer.move == kPrefetch ? call.results : call.operands;
  transfer.device_address = size_t(buffers.buffers[1]->data);

  if (on_gpu) transfer.stream = Ask(call, call.api->stream);
  SlotKey key{Ask(call, call.api->run), Ask(call, call.api->device), transfer.slot};
  Tier* tier = on_gpu ? shoehorn_open_pinned(key.device) : spill_file.load();
  if (!tier) return Internal("There is no tier to offload to.");

  Slot& slot = OpenSlot(key, transfer.device_address, tier);
  Failure failure = transfer.Perform(*slot.tier, slot.blocks);
  // XLA is about to free the buffers of any other copies.
  if (failure.code && on_gpu) tier->gpu->Synchronize();
  if (failure.code || slot.blocks.empty()) CloseSlot(key);
  return failure;
}

ffi::Error* Serve(const ffi::Call& call, bool on_gpu) {
  ffi::Extension* extension = call.header.extension;
  if (extension && extension->type == ffi::MetadataRequest::kType) {
    ffi::Metadata& metadata = *reinterpret_cast<ffi::MetadataRequest*>(extension)->metadata;
    metadata.version = {{sizeof(ffi::Version), nullptr}, 0, 3};
    metadata.traits = 0;
    return nullptr;
  }
  Failure failure = Handle(call, on_gpu);
  ffi::NewError error{{sizeof error, nullptr}, failure.text.c_str(), failure.code};
  return failure.code ? call.api->new_error(&error) : nullptr;
}

}  // namespace

EXPORT ffi::Error* shoehorn_transfer_cpu(ffi::Call* call) { return Serve(*call, false); }
EXPORT ffi::Error* shoehorn_transfer_cuda(ffi::Call* call) { return Serve(*call, true); }
// It must stay open for as long as a program may run.
EXPORT void shoehorn_set_spill_file(Tier* tier) { spill_file = tier; }
