#include "xla_requests.h"

#include <atomic>
#include <chrono>
#include <cstdio>

#include "refusal.h"

namespace shoehorn {
namespace {

thread_local size_t own_ceiling = kUnlimited;
std::atomic<size_t> workers_ceiling = kUnlimited;  // the lowest of all the threads' own
std::atomic<ThreadTest> is_users_thread = nullptr;

void LogRefusal(const Arena& arena, size_t size) {
  // XLA asks again at once.
  using Clock = std::chrono::steady_clock;
  thread_local size_t latest_size;
  thread_local Clock::time_point latest_time;
  if (size == latest_size && Clock::now() - latest_time < std::chrono::seconds(1)) return;
  fprintf(stderr, "Shoehorn: %s\n", ExplainRefusal(arena, size).c_str());
  latest_size = size;
  latest_time = Clock::now();
}

}  // namespace

size_t AllocateForXla(Arena& arena, size_t size, Stream stream) {
  size_t ceiling = workers_ceiling;
  if (ceiling != kUnlimited && is_users_thread.load()()) ceiling = own_ceiling;
  size_t address = arena.Allocate(size, stream, ceiling);
  if (address || ceiling != kUnlimited) return address;
  arena.JournalRefusal(size);
  LogRefusal(arena, size);
  return 0;
}

void SetCeiling(size_t own, size_t workers, ThreadTest is_users) {
  own_ceiling = own;
  is_users_thread = is_users;
  workers_ceiling = workers;
}

bool HasCeiling() { return workers_ceiling != kUnlimited; }

}  // namespace shoehorn
