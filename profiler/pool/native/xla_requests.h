// What the hooks do with a request of XLA's. Other libraries' requests don't pass through here.
#pragma once

#include "arena.h"

namespace shoehorn {

// Returns 0 for a refusal, which it explains on standard error, since XLA's exception can carry no
// text of ours. Refusals under a ceiling are expected, and pass in silence.
size_t AllocateForXla(Arena& arena, size_t size, Stream stream);

// Refuses, in any arena, what would bring the live bytes above a ceiling: `own` for the calling
// thread, and `workers` for every thread on which `is_users` returns null.
using ThreadTest = void* (*)();
void SetCeiling(size_t own, size_t workers, ThreadTest is_users);

// Whether any thread has a ceiling.
bool HasCeiling();

}  // namespace shoehorn
