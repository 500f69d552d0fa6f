// Seeded random work on the native code, for `make sanitize` and `make portability`.
#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>
#endif

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <random>
#include <thread>

#include "cuda_driver.h"
#include "journal.h"
#include "tier.h"

#define CHECK(condition) \
  ((condition) ? void() : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), abort()))

using namespace shoehorn;
using Random = std::mt19937_64;

namespace {

const std::string kTemporary = std::filesystem::temp_directory_path().string();

bool Same(std::optional<Range> a, std::optional<Range> b) {
  return a && b ? a->start == b->start && a->size == b->size : !a && !b;
}

// The model is a flag for each unit. The index grows to three levels, and shrinks to nothing.
void IndexAgreesWithFlags(int seed) {
  constexpr size_t kUnits = 20000;
  Random random(seed);
  RangeIndex index;
  std::vector<char> flags(kUnits + 1);
  for (int step = 0; step < 40000; ++step) {
    Range range{random() % (kUnits - 8), 1 + random() % (step < 20000 ? 2 : 8)};
    auto first = flags.begin() + range.start;
    size_t inside = std::count(first, first + range.size, 1);
    bool adds = random() % 100 < (step < 20000 ? 60 : 2);
    if (adds && inside) continue;
    if (adds) {
      Range joined = index.Add(range);
      CHECK(Same(joined, index.From(range.start)));
    } else if (!index.Remove(range)) {
      CHECK(inside < range.size && index.Erase(range) == (inside > 0));
    } else {
      CHECK(inside == range.size);
    }
    std::fill_n(first, range.size, adds);
    if (step % 97) continue;

    std::vector<Range> members, found = index.Overlaps({0, kUnits});
    std::optional<Range> first_fit;
    size_t size = 1 + random() % 16, largest = 0;
    for (size_t at = 0; at < kUnits; ++at) {
      if (!flags[at]) continue;
      if (!at || !flags[at - 1]) members.push_back({at, 0});
      largest = std::max(largest, ++members.back().size);
      if (flags[at + 1] || members.back().size < size) continue;
      if (!first_fit) first_fit = members.back();
    }
    CHECK(std::equal(members.begin(), members.end(), found.begin(), found.end(), Same));
    CHECK(index.Largest() == largest);
    CHECK(Same(index.TakeFirstFit(size), first_fit));
    if (first_fit) index.Add({first_fit->start, size});
  }
  index.Erase({0, kUnits});
  CHECK(index.empty());
}

void ManyBlocksAreAllFoundAgain() {
  Random random(0);
  Tier* host = shoehorn_open_host();
  std::vector<uintptr_t> blocks(100000);
  for (uintptr_t& block : blocks) block = shoehorn_allocate(host, random() % 2000, nullptr);
  std::shuffle(blocks.begin(), blocks.end(), random);
  for (uintptr_t block : blocks) CHECK(!shoehorn_free(host, block) && shoehorn_free(host, block));
  CHECK(host->GetStats().held == 0);
}

// Each block carries bytes of its own from tier to tier, so two owners of one byte would show.
void Churn(const std::vector<Tier*>& tiers, int seed) {
  Random random(seed);
  void* stream;
  cuda::driver().StreamCreate(&stream, cuda::kNonBlocking);
  shoehorn_set_stream_lasts(tiers.back(), stream, seed % 2);
  struct Held {
    shoehorn_place place;
    std::string bytes;
  };
  std::vector<Held> held;
  auto drop = [&] {
    std::string bytes(held.back().bytes.size(), 0);
    CHECK(!shoehorn_copy({nullptr, size_t(bytes.data()), 0}, held.back().place, bytes.size()));
    CHECK(bytes == held.back().bytes);
    CHECK(!shoehorn_free(held.back().place.tier, held.back().place.block));
    held.pop_back();
  };
  for (int step = 0; step < 1200; ++step) {
    Tier* tier = tiers[random() % tiers.size()];
    std::shuffle(held.begin(), held.end(), random);
    size_t choice = random() % 100;
    if (choice < 2) shoehorn_trim(tier);
    if (choice >= 60 && !held.empty()) {
      drop();
      continue;
    }
    bool moves = choice >= 35 && !held.empty();
    size_t size = moves ? held.back().bytes.size() : random() % (size_t{2} << random() % 22);
    shoehorn_place place{tier, shoehorn_allocate(tier, size, stream), 0};
    if (!place.block) {
      CHECK(errno == ENOMEM && strstr(shoehorn_last_error(), "no room"));
    } else if (moves) {
      shoehorn_place old = std::exchange(held.back().place, place);
      bool is_queued = tier->gpu && tier->gpu == old.tier->gpu;
      CHECK(!(is_queued ? shoehorn_copy_async(place, old, size, stream)
                        : shoehorn_copy(place, old, size)));
      CHECK(!shoehorn_free(old.tier, old.block));
    } else {
      held.push_back({place, std::string(size, char(random()))});
      CHECK(!shoehorn_copy(place, {nullptr, size_t(held.back().bytes.data()), 0}, size));
    }
    Stats stats = tier->GetStats();
    CHECK(stats.live <= stats.held && stats.held <= stats.reserved &&
          stats.reserved <= stats.limit);
  }
  while (!held.empty()) drop();
  shoehorn_set_stream_lasts(tiers.back(), stream, 0);
  cuda::driver().StreamDestroy(stream);
}

std::string NewFolder() {
  std::string name = kTemporary + "/shoehorn-" + std::to_string(std::random_device()());
  CHECK(std::filesystem::create_directory(name));
  return name;
}

// In short segments, while other threads allocate.
void RecordOverAndOver() {
  for (uint32_t site = 1; site < 20; ++site) {
    std::string folder = NewFolder();
    Tape* tape = journal::Open(folder, 16);
    uint32_t call = journal::Enter(site);
    Tier* file = shoehorn_open_file(kTemporary.c_str());
    journal::NoteArgument(file->number(), file->Allocate(1), site, 0, true);
    journal::Sample();
    shoehorn_close(file);
    journal::Leave(call, site + 1);
    CHECK(tape && !journal::Close(tape) && std::filesystem::remove_all(folder) > 1);
  }
}

// Past 4 GiB too, where an offset of 32 bits would wrap.
void FilesKeepBytesAndGiveRoomBack() {
  std::string folder = NewFolder();
  os::File file = os::CreateTemporary(folder);
  CHECK(file != os::kNoFile && os::FreeDiskBytes(file) > 0);
  Range places[] = {{4096, 8}, {(size_t{1} << 32) + 4096, 8}};
  for (Range place : places) {
    CHECK(!os::TakeRoom(file, place) && os::Transfer(file, true, &place.start, place) == 8);
  }
  for (Range place : places) {
    size_t read = 0;
    CHECK(os::Transfer(file, false, &read, place) == 8 && read == place.start);
  }
  size_t last = 0;
  os::GiveRoomBack(file, {places[1].start, 4096});
  os::Transfer(file, false, &last, places[1]);
  CHECK(!last);
  os::Close(file);
  CHECK(std::filesystem::remove(folder));
  CHECK(os::CreateTemporary(folder) == os::kNoFile && errno == ENOENT);
}

void ForkOverAndOver([[maybe_unused]] Tier* host, [[maybe_unused]] Tier* file) {
#ifndef _WIN32
  for (int forks = 0, status; forks < 20; ++forks) {
    if (!fork()) {
      alarm(20);
      // It allocates nothing else: a sanitizer's own malloc isn't safe across a fork.
      _exit(host->GetStats().limit && file->IsParents() && !file->Allocate(1) ? 0 : 1);
    }
    CHECK(wait(&status) > 0 && status == 0);
  }
#endif
}

void ThreadsShareAllTiersAcrossForks() {
  Tier *host = shoehorn_open_host(), *file = shoehorn_open_file(kTemporary.c_str());
  std::vector<Tier*> tiers{host, file, shoehorn_open_device(1), shoehorn_open_pinned(0),
                           shoehorn_open_device(0)};
  for (Tier* tier : tiers) CHECK(tier && !shoehorn_set_limit(tier, 6 << 20));
  std::string folder = NewFolder();
  Tape* whole = journal::Open(folder, 64);
  CHECK(whole);
  std::vector<std::thread> threads;
  for (int seed = 0; seed < 6; ++seed) threads.emplace_back(Churn, tiers, seed);
  ForkOverAndOver(host, file);
  RecordOverAndOver();
  for (std::thread& thread : threads) thread.join();
  CHECK(!journal::Close(whole));
  std::filesystem::remove_all(folder);
  for (Tier* tier : tiers) {
    shoehorn_trim(tier);
    CHECK(tier->GetStats().refusals && shoehorn_get_stats(tier).reserved_bytes == 0);
    shoehorn_close(tier);
  }
}

}  // namespace

int main() {
  for (int seed = 0; seed < 3; ++seed) IndexAgreesWithFlags(seed);
  ManyBlocksAreAllFoundAgain();
  FilesKeepBytesAndGiveRoomBack();
  ThreadsShareAllTiersAcrossForks();
  puts("The native checks passed.");
}
