// Offload and prefetch, as calls that XLA makes while it runs a program. `_ir/transfers.py` emits
// them. Each run on each device has its own slots, and a slot is a stack of host blocks, so that a
// loop can offload in every iteration and its gradient can take the blocks back in reverse.
// Streamed arguments have blocks already, which Python binds to their numbers for one run.
#include <cstring>
#include <map>
#include <mutex>
#include <thread>
#include <tuple>
#include <utility>

#include "cuda_device.h"
#include "export.h"
#include "journal.h"
#include "xla_ffi.h"

using namespace shoehorn;

namespace {

enum Move : int64_t { kOffload = 1, kRelease, kPrefetch, kAwait };

struct HostBlock {
  Tier* tier;  // null for ordinary memory
  size_t address;
  bool is_argument = false;
  size_t device_address = 0;  // of the copy in flight
  cuda::Handle ticket = nullptr;

  void Free() const {
    if (!is_argument) tier->Free(address);
  }
};

struct Slot {
  size_t first_address;  // on the device, of the first value that it took
  Tier* tier;
  std::thread::id launcher = std::this_thread::get_id();
  std::vector<HostBlock> blocks = {};

  void FreeBlocks() {
    for (HostBlock& block : blocks) block.Free();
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
auto& arguments = *new std::map<std::pair<int64_t, int64_t>, HostBlock>;  // by device and number
bool is_any_written = false;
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

std::optional<HostBlock> BoundArgument(int64_t device, int64_t number, bool to_write) {
  std::lock_guard lock(slots_mutex);
  is_any_written |= to_write;
  auto found = arguments.find({device, number});
  return found == arguments.end() ? std::nullopt : std::optional(found->second);
}

struct Transfer {
  // The attributes, in the order of their names.
  int64_t argument, bytes, count, frees, is_optional, move, offset, row, slot, stride;
  int64_t device = 0;
  size_t device_address = 0;
  cuda::Handle stream = nullptr;

  Failure Start(cuda::Device* gpu, HostBlock& block) const {
    block.device_address = device_address;
    cuda::Strided on_host{block.address + offset, size_t(bytes), size_t(count), size_t(stride)};
    if (!gpu) return CopyNow(block.tier, on_host);
    return FromCuda(
        gpu->StartCopy(stream, move == kOffload, device_address, on_host, &block.ticket));
  }

  // On the CPU, a thread of its own would only take a core from the computation.
  Failure CopyNow(Tier* file, cuda::Strided on_host) const {
    Event wait = journal::Now(Kind::kWait);
    for (size_t run = 0; run < on_host.count; ++run) {
      size_t host = on_host.address + run * on_host.stride, own = device_address + run * bytes;
      if (!file) {
        memcpy(reinterpret_cast<void*>(own), reinterpret_cast<void*>(host), bytes);
      } else if (MoveInFile(*file, move == kOffload, own, host, bytes)) {
        return Internal(shoehorn_last_error());
      }
    }
    wait.block = row;
    if (journal::TimesWaits()) journal::NoteWait(wait, journal::Now(Kind::kWait).time - wait.time);
    return {};
  }

  Failure Finish(cuda::Device* gpu, HostBlock& block) const {
    Failure failure = FromCuda(gpu ? gpu->Fence(stream, block.ticket, row) : 0);
    if (failure.code || block.device_address == device_address) return failure;
    return Internal("XLA moved a buffer while Shoehorn was copying it.");
  }

  Failure Perform(Tier& tier, std::vector<HostBlock>& blocks) const {
    bool is_start = move == kOffload || move == kPrefetch;
    if (is_start && argument >= 0) {
      std::optional<HostBlock> bound = BoundArgument(device, argument, move == kOffload);
      if (!bound) return Internal("A step that streams its arguments was run without them.");
      blocks.push_back(*bound);
    } else if (move == kOffload) {
      size_t address = shoehorn_allocate(&tier, bytes, stream);
      if (!address) return {ffi::NewError::kResourceExhausted, shoehorn_last_error()};
      blocks.push_back({&tier, address});
    }
    if (blocks.empty()) {
      return is_optional ? Failure{} : Internal("A value was prefetched, but never offloaded.");
    }
    if (is_start) return Start(tier.gpu, blocks.back());
    Failure failure = Finish(tier.gpu, blocks.back());
    if (frees || argument >= 0) {
      blocks.back().Free();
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
  Transfer transfer{attribute(0), attribute(1), attribute(2), attribute(3), attribute(4),
                    attribute(5), attribute(6), attribute(7), attribute(8), attribute(9)};
  const ffi::Buffers& buffers = transfer.move == kPrefetch ? call.results : call.operands;
  transfer.device_address = size_t(buffers.buffers[1]->data);

  if (on_gpu) transfer.stream = Ask(call, call.api->stream);
  transfer.device = Ask(call, call.api->device);
  SlotKey key{Ask(call, call.api->run), transfer.device, transfer.slot};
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
// The tier must stay open for as long as a program may run.
EXPORT void shoehorn_set_spill_file(Tier* tier) { spill_file = tier; }

// Without a tier, the argument lies in ordinary memory, and is only read. Steps that bind arguments
// take turns.
EXPORT void shoehorn_bind_argument(int64_t device, int64_t number, Tier* tier, size_t address) {
  std::lock_guard lock(slots_mutex);
  arguments[{device, number}] = {tier, address, true};
}
// Returns whether the run has written to any argument.
EXPORT bool shoehorn_unbind_arguments() {
  std::lock_guard lock(slots_mutex);
  arguments.clear();
  return std::exchange(is_any_written, false);
}
