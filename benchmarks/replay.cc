// Replays a trace on one allocator, for `allocators.py`:
//   replay ALLOCATOR WRITES SETUP LIMIT < EVENTS
//
// An event is two int64: a block's number, and its size or -1 to free it. The first SETUP events
// run once. The others run once to warm up, and then in timed passes.
#include <shoehorn.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "../profiler/pool/native/cuda_driver.h"

using namespace shoehorn::cuda;

namespace {

constexpr double kLeastSeconds = 0.3;
constexpr size_t kLeastPasses = 3;
constexpr int kReleaseThreshold = 4, kMostReserved = 6;  // attributes of CUDA's own pool

struct Event {
  int64_t block, size;
};

std::vector<Event> events;
size_t setup;
bool writes;

[[noreturn]] void Stop(const char* why) {
  fprintf(stderr, "%s\n", why);
  exit(1);
}

// `settle` runs between passes, untimed. `reserved` gives the most that the allocator has held.
template <class Allocate, class Free, class Settle, class Reserved>
void Replay(Allocate allocate, Free free, Settle settle, Reserved reserved) {
  std::vector<size_t> blocks(events.size());
  int64_t page = getpagesize();
  auto run = [&](size_t first, size_t end) {
    auto start = std::chrono::steady_clock::now();
    for (size_t index = first; index < end; ++index) {
      auto [block, size] = events[index];
      if (size < 0) {
        free(blocks[block]);
        continue;
      }
      if (!(blocks[block] = allocate(size))) Stop("It ran out of memory.");
      auto* bytes = reinterpret_cast<volatile char*>(blocks[block]);
      for (int64_t at = 0; writes && at < size; at += page) bytes[at] = 1;
    }
    std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    settle();
    return seconds.count();
  };
  run(0, setup);
  double first = run(setup, events.size()), total = 0;
  std::vector<double> passes;
  while (passes.size() < kLeastPasses || total < kLeastSeconds) {
    total += passes.emplace_back(run(setup, events.size()));
  }
  std::sort(passes.begin(), passes.end());
  double pairs = (events.size() - setup) / 2.0;
  printf("%g %g %zu\n", first / pairs, passes[passes.size() / 2] / pairs, size_t(reserved()));
}

size_t MostResident() {
  rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * size_t{1024};
}

template <class Settle, class Reserved>
void ReplayOn(shoehorn_tier* tier, Handle stream, size_t limit, Settle settle, Reserved reserved) {
  if (!tier) Stop(shoehorn_last_error());
  if (limit) shoehorn_set_limit(tier, limit);
  Replay([&](size_t size) { return shoehorn_allocate(tier, size, stream); },
         [&](size_t block) { shoehorn_free(tier, block); }, settle, reserved);
}

void ReplayOnGpu(const std::string& allocator, size_t limit) {
  Handle context, stream, pool;
  if (Result result = driver().Init(0)) Stop(Describe(result).c_str());
  driver().DevicePrimaryCtxRetain(&context, 0);
  InContext in(context);
  driver().StreamCreate(&stream, kNonBlocking);
  auto settle = [&] { driver().StreamSynchronize(stream); };
  size_t block = 0;

  if (allocator == "cuMemAlloc") {
    Call<size_t*, size_t> allocate("cuMemAlloc_v2");
    Replay([&](size_t size) { return allocate(&block, size) ? 0 : block; },
           Call<size_t>("cuMemFree_v2"), settle, [] { return 0; });
  } else if (allocator == "cuMemAllocAsync") {
    // At its fastest: by default it gives its memory back at every synchronisation.
    size_t bytes = SIZE_MAX;
    Call<Handle*, int>("cuDeviceGetDefaultMemPool")(&pool, 0);
    Call<Handle, int, size_t*>("cuMemPoolSetAttribute")(pool, kReleaseThreshold, &bytes);
    Call<size_t*, size_t, Handle> allocate("cuMemAllocAsync");
    Call<Handle, int, size_t*> read("cuMemPoolGetAttribute");
    Replay([&](size_t size) { return allocate(&block, size, stream) ? 0 : block; },
           [&](size_t block) { driver().MemFreeAsync(block, stream); }, settle,
           [&] { return read(pool, kMostReserved, &bytes) ? 0 : bytes; });
  } else {
    shoehorn_tier* tier = shoehorn_open_device(0);
    if (tier) shoehorn_set_stream_lasts(tier, stream, allocator == "device-lasting");
    // Without a trim, it never holds less than before.
    ReplayOn(tier, stream, limit, settle, [&] { return shoehorn_get_stats(tier).reserved_bytes; });
  }
}

}  // namespace

int main(int, char** arguments) {
  std::string allocator = arguments[1];
  writes = atoi(arguments[2]);
  setup = atoll(arguments[3]);
  size_t limit = atoll(arguments[4]);
  for (Event event; fread(&event, sizeof event, 1, stdin);) events.push_back(event);

  if (allocator == "malloc") {
    Replay([](size_t size) { return size_t(malloc(size)); },
           [](size_t block) { free(reinterpret_cast<void*>(block)); }, [] {}, MostResident);
  } else if (allocator == "host") {
    ReplayOn(shoehorn_open_host(), nullptr, limit, [] {}, MostResident);
  } else {
    ReplayOnGpu(allocator, limit);
  }
}
