#include "cpu_seam.h"

#include <execinfo.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <utility>

#include "rebind.h"
#include "xla_requests.h"

namespace shoehorn::cpu_seam {
namespace {

// The kernel libraries inside jaxlib call posix_memalign too, and crash when they are refused.
// They share XLA's wrapper around it, so it takes two return addresses to tell them apart.
using CallSite = std::array<void*, 2>;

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
CallSite buffer_site;

__attribute__((noinline)) int Allocate(void** out, size_t alignment, size_t size) {
  // Sanitizers and tail calls change how many frames lie below the caller's.
  void* frames[5] = {};
  int depth = backtrace(frames, 4);
  void** caller = std::find(frames, frames + depth - 1, __builtin_return_address(0));
  CallSite site{caller[0], caller[1]};

  size_t proof = size;
  if (size && awaited_size.compare_exchange_strong(proof, 0)) {
    buffer_site = site;
    learnt = true;
  }
  if (learnt && site == buffer_site && alignment <= kAlignment) {
    *out = reinterpret_cast<void*>(AllocateForXla(*arena, size, nullptr));
    return *out ? 0 : ENOMEM;
  }
  int error = posix_memalign(out, alignment, size);
  if (!error && learnt) scratch.Add(*out, size);
  return error;
}

void Free(void* pointer) {
  if (arena->Owns(size_t(pointer))) {
    arena->Free(size_t(pointer));
  } else {
    scratch.Forget(pointer);
    free(pointer);
  }
}

}  // namespace

bool Install(const char* jaxlib, Arena* pool, size_t proof_size) {
  arena = pool;
  awaited_size = proof_size;
  return Rebind(jaxlib, "free", reinterpret_cast<void*>(Free)) &&
         Rebind(jaxlib, "posix_memalign", reinterpret_cast<void*>(Allocate));
}

size_t ScratchPeak() { return scratch.peak(); }

}  // namespace shoehorn::cpu_seam
