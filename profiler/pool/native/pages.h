// Which of an arena's pages hold memory, under its limit.
//
// A page is held while a live block touches it. It then stays committed, idle, until the limit or
// the system needs it elsewhere. So holes never use up the limit for a block that fits in none.
#pragma once

#include "backing.h"

namespace shoehorn {

class Pages {
 public:
  explicit Pages(Backing& backing);

  // Holding fails if the limit is reached or the system is full. The range may be empty.
  bool Hold(Range pages);
  void Release(Range pages);
  // Returns false, and changes nothing, if more than that is held.
  bool SetLimit(size_t bytes);
  // Decommits idle pages. Returns how many bytes that was.
  size_t Reclaim(size_t wanted);

  Range Within(Range range) const;
  Range TouchedBy(Range range) const;
  size_t held() const { return held_; }
  size_t reserved() const { return reserved_; }
  size_t limit() const { return limit_; }

 private:
  bool Commit(Range pages);

  Backing& backing_;
  const size_t page_;
  RangeIndex idle_;
  size_t held_ = 0, reserved_ = 0, limit_;
};

inline Range Pages::Within(Range range) const {
  size_t start = RoundUp(range.start, page_), end = RoundDown(range.end(), page_);
  return {start, end > start ? end - start : 0};
}

inline Range Pages::TouchedBy(Range range) const {
  size_t start = RoundDown(range.start, page_);
  return {start, RoundUp(range.end(), page_) - start};
}

}  // namespace shoehorn
