#include "journal.h"

#include <atomic>
#include <cerrno>
#include <chrono>
#include <list>
#include <thread>

#include "arena.h"
#include "tape.h"

namespace shoehorn::journal {
namespace {

struct Call {
  std::thread::id thread;
  uint32_t number, site;
  uint64_t start, blocks_before;
  std::vector<std::pair<uint32_t, size_t>> blocks;  // a tier and an address each
};

struct LiveBlock {
  Event allocated, argument;
};

struct TierState {
  size_t live = 0;
  std::map<Kind, Event> levels;  // the latest of each kind that isn't about a block or a call
  std::unordered_map<size_t, LiveBlock> blocks;
};

// Its mutex is always taken last: after `listing`, and after an arena's.
struct State {
  std::mutex mutex;
  std::list<Tape> tapes;
  std::atomic<bool> is_on = false, times_waits = false;
  std::map<uint32_t, TierState> tiers;
  std::vector<Call> calls;
  std::unordered_map<uint32_t, uint64_t> calls_at;  // by site
  uint32_t call_count = 0;
  uint32_t last_refused_call = 0;
  uint64_t block_count = 0;
};

// Never destroyed: libraries free blocks after the static destructors have run.
State* const state = new State;
std::mutex listing;
auto& arenas = *new std::set<Arena*>;

uint64_t Clock() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::vector<Event> Snapshot() {
  std::vector<Event> events;
  for (auto& [number, tier] : state->tiers) {
    for (auto& [kind, event] : tier.levels) events.push_back(event);
    for (auto& [address, block] : tier.blocks) {
      events.emplace_back(block.allocated).kind = Kind::kCarry;
      if (block.argument.site) events.push_back(block.argument);
    }
  }
  return events;
}

// Call it before the state changes, so that a new segment starts with what was live until now.
void Write(const Event& event) {
  for (Tape& tape : state->tapes) {
    if (tape.IsFull()) tape.StartSegment(Clock(), Snapshot());
    tape.Write(event);
  }
}

Call* Stamp(Event& event) {
  event.time = Clock();
  auto& calls = state->calls;
  if (calls.empty()) return nullptr;
  auto is_own = [](const Call& call) { return call.thread == std::this_thread::get_id(); };
  auto own = std::find_if(calls.rbegin(), calls.rend(), is_own);
  Call& call = own == calls.rend() ? calls.back() : *own;
  event.site = call.site;
  event.call = call.number;
  return &call;
}

LiveBlock* Find(uint32_t tier, size_t address) {
  auto in = state->tiers.find(tier);
  if (in == state->tiers.end()) return nullptr;
  auto found = in->second.blocks.find(address);
  return found == in->second.blocks.end() ? nullptr : &found->second;
}

void NoteBlock(Event event, TierState& tier) {
  event.time = Clock();
  if (Call* call = event.kind == Kind::kAllocate ? Stamp(event) : nullptr) {
    call->blocks.emplace_back(event.tier, event.address);
  }
  event.block = ++state->block_count;
  Write(event);
  tier.blocks[event.address] = {event, {}};
  tier.live += event.size;
  for (Tape& tape : state->tapes) tape.NoteLive(tier.levels[Kind::kTier].site, tier.live);
}

void NoteFree(Event event, TierState& tier) {
  auto found = tier.blocks.find(event.address);
  if (found == tier.blocks.end()) return;
  Stamp(event);
  event.block = found->second.allocated.block;
  Write(event);
  tier.blocks.erase(found);
  tier.live -= event.size;
}

}  // namespace

void Add(Arena& arena) {
  // Registered after the arenas' own handlers, so that it locks before them. A child records
  // nothing of its parent's, and leaves the parent's files alone.
  static std::once_flag once;
  std::call_once(once, [] {
    os::AtFork([] { listing.lock(); }, [] { listing.unlock(); },
               [] {
                 new (state) State;
                 listing.unlock();
               });
  });
  static uint32_t count = 0;
  std::lock_guard lock(listing);
  arenas.insert(&arena);
  arena.SetJournalled(++count, state->is_on);
}

void Remove(Arena& arena) {
  std::lock_guard lock(listing);
  arenas.erase(&arena);
  std::lock_guard own(state->mutex);
  state->tiers.erase(arena.number());
}

Tape* Open(std::string folder, size_t segment_events) {
  std::lock_guard lock(listing);
  std::unique_lock own(state->mutex);
  Tape& tape = state->tapes.emplace_back(std::move(folder), segment_events);
  tape.StartSegment(Clock(), Snapshot());
  if (int error = tape.error()) {
    state->tapes.pop_back();
    errno = error;
    return nullptr;
  }
  own.unlock();
  if (!state->is_on.exchange(true)) {
    for (Arena* arena : arenas) arena->SetJournalled(arena->number(), true);
  }
  return &tape;
}

int Close(Tape* tape) {
  std::lock_guard lock(listing);
  std::unique_lock own(state->mutex);
  int error = tape->error();
  state->tapes.remove_if([&](const Tape& other) { return &other == tape; });
  if (!state->tapes.empty()) return error;
  state->is_on = false;
  state->tiers.clear();
  state->calls.clear();
  state->calls_at.clear();
  own.unlock();
  for (Arena* arena : arenas) arena->SetJournalled(arena->number(), false);
  return error;
}

uint32_t Enter(uint32_t site) {
  std::lock_guard lock(state->mutex);
  if (state->tapes.empty()) return 0;
  uint32_t number = ++state->call_count;
  state->calls.push_back(
      {std::this_thread::get_id(), number, site, Clock(), state->block_count, {}});
  return number;
}

bool Leave(uint32_t number, uint32_t site) {
  std::lock_guard lock(state->mutex);
  auto& calls = state->calls;
  auto call = std::find_if(calls.begin(), calls.end(), [&](Call& c) { return c.number == number; });
  if (call == calls.end()) return false;
  uint64_t count = ++state->calls_at[site];
  // A call that took nothing and made no other call is of no interest.
  if (call->blocks_before != state->block_count || number != state->call_count) {
    thread_local uint64_t thread = os::ThreadId();
    Write({Clock(), count, call->start, thread, site, number, 0, Kind::kCall});
  }
  if (site != call->site) {
    for (auto [tier, address] : call->blocks) {
      LiveBlock* block = Find(tier, address);
      if (block && block->allocated.call == number) block->allocated.site = site;
    }
  }
  // An interrupt may have kept the thread from leaving a later call.
  auto is_own = [thread = call->thread](const Call& other) { return other.thread == thread; };
  calls.erase(std::remove_if(call, calls.end(), is_own), calls.end());
  return number == state->last_refused_call;
}

Event Now(Kind kind) {
  std::lock_guard lock(state->mutex);
  Event event;
  event.kind = kind;
  Stamp(event);
  return event;
}

void Note(Event event) {
  std::lock_guard lock(state->mutex);
  if (state->tapes.empty()) return;
  TierState& tier = state->tiers[event.tier];
  if (event.kind == Kind::kAllocate || event.kind == Kind::kCarry) return NoteBlock(event, tier);
  if (event.kind == Kind::kFree) return NoteFree(event, tier);
  if (event.kind == Kind::kRefuse) {
    Stamp(event);
    state->last_refused_call = event.call;
    return Write(event);
  }
  auto level = tier.levels.find(event.kind);
  if (level != tier.levels.end() && level->second.size == event.size) return;
  event.time = Clock();
  Write(event);
  tier.levels[event.kind] = event;
}

void NoteArgument(uint32_t tier, size_t address, uint32_t site, size_t argument, bool is_final) {
  std::lock_guard lock(state->mutex);
  LiveBlock* block = Find(tier, address);
  if (!block || block->argument.call) return;
  Event event{Clock(), block->allocated.block, address, argument, site, is_final,
              tier,    Kind::kArgument};
  Write(event);
  block->argument = event;
}

void SetTimesWaits(bool times_waits) { state->times_waits = times_waits; }

bool TimesWaits() { return state->times_waits && state->is_on; }

void NoteWait(Event wait, uint64_t nanoseconds) {
  std::lock_guard lock(state->mutex);
  wait.size = nanoseconds;
  Write(wait);
}

void Sample() {
  std::lock_guard lock(listing);
  for (Arena* arena : arenas) arena->JournalInUse();
}

}  // namespace shoehorn::journal
