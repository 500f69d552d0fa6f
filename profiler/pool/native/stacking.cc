// Any placement can be lowered until each block rests on another, and then built from the bottom
// up. So at the lowest level on which blocks could rest, the search takes the moment with the
// fewest choices for the failures that it has caused, and tries each of them there, and then none.
// It turns back as soon as what is left can't fit at some moment, and solves stretches of time that
// no remaining block links one by one.
#include "stacking.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <vector>

namespace shoehorn {
namespace {

constexpr int64_t kFirstEffort = 1'000'000;

// A block that is still to be placed. Its times are numbers of the moments that `Stack` keeps.
struct Open {
  int first, last;
  int64_t size;
  int64_t at;  // where it would rest now
  int index;
  bool is_passed_over;  // at that offset, so it must rest on a block that is still open

  bool LivesAt(int moment) const { return first <= moment && moment <= last; }
  bool Meets(const Open& other) const { return first <= other.last && other.first <= last; }
};

struct Search {
  int64_t border, top, effort;
  int64_t* offsets;
  std::vector<int64_t> loads, failures;  // by moment

  int64_t Resting(int64_t size, int64_t on) const {
    return on < border && border < on + size ? border : on;
  }

  // `open` is sorted by birth.
  bool Solve(const std::vector<Open>& open) {
    for (auto start = open.begin(), end = start; start != open.end(); start = end) {
      int last = start->last;
      for (; end != open.end() && end->first <= last; ++end) last = std::max(last, end->last);
      if (!SolveLinked({start, end}, last)) return false;
    }
    return true;
  }

  bool SolveLinked(std::vector<Open> open, int last) {
    while (effort > 0) {
      int64_t level = INT64_MAX, lowest_end = INT64_MAX;
      for (const Open& block : open) {
        if (!block.is_passed_over) level = std::min(level, block.at);
        lowest_end = std::min(lowest_end, block.at + block.size);
      }
      // To go as high as the end of another block would leave a gap that it could have filled.
      if (level >= lowest_end || !MayFit(open, last, level)) return false;

      std::vector<Open*> choices = Choices(open, last, level);
      for (Open* choice : choices) {
        if (!choice->is_passed_over && Solve(After(open, *choice))) {
          offsets[choice->index] = level;
          return true;
        }
        for (Open* twin : choices) {
          twin->is_passed_over |= std::tie(twin->first, twin->last, twin->size) ==
                                  std::tie(choice->first, choice->last, choice->size);
        }
      }
    }
    return false;
  }

  std::vector<Open> After(const std::vector<Open>& open, const Open& placed) {
    effort -= open.size();
    std::vector<Open> rest;
    rest.reserve(open.size());
    for (Open block : open) {
      if (block.index == placed.index) continue;
      if (block.Meets(placed) && block.at < placed.at + placed.size) {
        block.at = Resting(block.size, placed.at + placed.size);
        block.is_passed_over = false;
      }
      rest.push_back(block);
    }
    return rest;
  }

  // At each moment, the blocks that can't lie below some offset must fit above it. Fills `loads`.
  bool MayFit(const std::vector<Open>& open, int last, int64_t level) {
    std::vector<std::pair<int64_t, const Open*>> lowest;
    lowest.reserve(open.size());
    for (const Open& block : open) {
      int64_t at = block.is_passed_over ? top : block.at;
      for (auto other = open.begin(); block.is_passed_over && other != open.end(); ++other) {
        if (other->index == block.index || !other->Meets(block)) continue;
        at = std::min(at, std::max(other->at, level) + other->size);
      }
      effort -= block.last - block.first + 1 + (block.is_passed_over ? open.size() : 0);
      lowest.emplace_back(at, &block);
    }
    std::sort(lowest.begin(), lowest.end(), [](auto a, auto b) { return a.first > b.first; });
    std::fill(loads.begin() + open[0].first, loads.begin() + last + 1, 0);
    for (auto [at, block] : lowest) {
      for (int moment = block->first; moment <= block->last; ++moment) {
        if (at + (loads[moment] += block->size) <= top) continue;
        ++failures[moment];
        return false;
      }
    }
    return true;
  }

  std::vector<Open*> Choices(std::vector<Open>& open, int last, int64_t level) const {
    auto is_ready = [&](const Open& block) { return block.at == level && !block.is_passed_over; };
    int first = open[0].first, best = first;
    std::vector<int> changes(last - first + 2);
    for (const Open& block : open) {
      changes[block.first - first] += is_ready(block);
      changes[block.last - first + 1] -= is_ready(block);
    }
    std::pair<double, int64_t> least{HUGE_VAL, 0};
    for (int moment = first, ready = 0; moment <= last; ++moment) {
      if (!(ready += changes[moment - first])) continue;
      int64_t slack = top - level - loads[moment];
      std::pair rank{(ready + (slack > 0)) / (1.0 + failures[moment]), slack};
      if (rank < least) std::tie(least, best) = std::pair(rank, moment);
    }

    std::vector<Open*> choices;
    for (Open& block : open) {
      if (is_ready(block) && block.LivesAt(best)) choices.push_back(&block);
    }
    std::sort(choices.begin(), choices.end(), [](Open* a, Open* b) { return a->index < b->index; });
    return choices;
  }
};

}  // namespace

bool Stack(const Lifetime* blocks, size_t count, int64_t border, int64_t top, int64_t effort,
           int64_t* offsets) {
  // Blocks that live together still do at the next death, so only deaths that follow a birth count.
  std::vector<std::pair<int64_t, bool>> events;
  for (size_t index = 0; index < count; ++index) {
    events.insert(events.end(), {{blocks[index].first, false}, {blocks[index].last, true}});
  }
  std::sort(events.begin(), events.end());
  std::vector<int64_t> moments;
  for (size_t next = 1; next < events.size(); ++next) {
    if (events[next].second && !events[next - 1].second) moments.push_back(events[next].first);
  }

  std::vector<int64_t> zeros(moments.size());
  Search search{border, top, 0, offsets, zeros, zeros};
  std::vector<Open> open;
  for (size_t index = 0; index < count; ++index) {
    auto [first, last, size] = blocks[index];
    int from = std::lower_bound(moments.begin(), moments.end(), first) - moments.begin();
    int end = std::upper_bound(moments.begin(), moments.end(), last) - moments.begin();
    open.push_back({from, end - 1, size, search.Resting(size, offsets[index]), int(index), false});
  }
  std::stable_sort(open.begin(), open.end(), [](auto& a, auto& b) { return a.first < b.first; });
  // An early mistake is rarely undone, so it starts over with what it has learnt of the moments.
  for (int64_t share = kFirstEffort; effort > 0; effort -= share, share += share / 4) {
    search.effort = std::min(share, effort);
    if (search.Solve(open)) return true;
    if (search.effort > 0) break;
  }
  return false;
}

}  // namespace shoehorn
