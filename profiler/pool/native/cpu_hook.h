// Puts an arena under XLA's CPU back end.
#pragma once

#include "arena.h"

namespace shoehorn::cpu_hook {

// Takes over aligned allocation and its frees in jaxlib. Nothing is pooled until a request for
// exactly `proof_size` bytes shows which call site makes XLA's buffers.
bool Install(const char* jaxlib, Arena* arena, size_t proof_size);

// The most bytes that oneDNN, YNNPACK and the like held at once, outside the pool.
size_t ScratchPeak();

}  // namespace shoehorn::cpu_hook
