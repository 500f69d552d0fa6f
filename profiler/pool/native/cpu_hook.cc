#include "cpu_hook.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "xla_requests.h"

namespace shoehorn::cpu_hook {
namespace {

class Scratch {
 public:
  void Add(void* pointer, size_t size) {
    std::lock_guard lock(mutex_);
    live_ += size - std::exchange(sizes_[pointer], size);
    peak_ = std::max<size_t>(peak_, live_);
  }

  void Forget(void* pointer) {
    if (!live_) return;
    std::lock_guard lock(mutex_);
    if (auto found = sizes_.extract(pointer)) live_ -= found.mapped();
  }

  size_t peak() const { return peak_; }

 private:
  ForkSafeMutex mutex_;
  std::unordered_map<void*, size_t> sizes_;
  std::atomic<size_t> live_ = 0, peak_ = 0;
};

// Never destroyed: XLA frees buffers after the static destructors have run.
Scratch& scratch = *new Scratch;
Arena* arena;
std::atomic<size_t> awaited_size;
std::atomic<bool> learnt;
os::CallSite buffer_site;
os::AlignedAllocator original;

// The kernel libraries inside jaxlib ask for aligned memory too, and crash when they are refused.
void* Allocate(size_t size, size_t alignment, os::CallSite site) {
  size_t proof = size;
  if (size && awaited_size.compare_exchange_strong(proof, 0)) {
    buffer_site = site;
    learnt = true;
  }
  if (learnt && site == buffer_site && alignment <= kAlignment) {
    return reinterpret_cast<void*>(AllocateForXla(*arena, size, nullptr));
  }
  void* pointer = original.allocate(size, alignment, site);
  if (pointer && learnt) scratch.Add(pointer, size);
  return pointer;
}

void Free(void* pointer) {
  if (arena->Owns(size_t(pointer))) {
    arena->Free(size_t(pointer));
  } else {
    scratch.Forget(pointer);
    original.free(pointer);
  }
}

}  // namespace

bool Install(const char* jaxlib, Arena* pool, size_t proof_size) {
  arena = pool;
  awaited_size = proof_size;
  return os::ReplaceAllocator(jaxlib, {Allocate, Free}, &original);
}

size_t ScratchPeak() { return scratch.peak(); }

}  // namespace shoehorn::cpu_hook
