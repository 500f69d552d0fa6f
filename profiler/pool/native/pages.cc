#include "pages.h"

namespace shoehorn {

Pages::Pages(Backing& backing)
    : backing_(backing), page_(backing.page), limit_(RoundDown(backing.available, page_)) {}

bool Pages::Hold(Range pages) {
  if (!pages.size) return true;
  if (pages.size > limit_ - held_ || !(idle_.Remove(pages) || Commit(pages))) return false;
  held_ += pages.size;
  return true;
}

void Pages::Release(Range pages) {
  if (!pages.size) return;
  idle_.Add(pages);
  held_ -= pages.size;
}

bool Pages::Commit(Range pages) {
  std::vector<Range> missing = idle_.Gaps(pages), committed = idle_.Overlaps(pages);
  // These pages leave the idle set first, or Reclaim could take them away.
  idle_.Erase(pages);
  size_t total = reserved_;
  for (Range gap : missing) total += gap.size;
  if (total > limit_) Reclaim(total - limit_);
  for (Range gap : missing) {
    // The system can run out before the limit does.
    if (!backing_.Commit(gap) && !(Reclaim(SIZE_MAX) && backing_.Commit(gap))) {
      for (Range part : committed) idle_.Add(part);
      return false;
    }
    committed.push_back(gap);
    reserved_ += gap.size;
  }
  return true;
}

bool Pages::SetLimit(size_t bytes) {
  size_t limit = RoundDown(std::min(bytes, backing_.available), page_);
  if (held_ > limit) return false;
  limit_ = limit;
  if (reserved_ > limit) Reclaim(reserved_ - limit);
  return true;
}

size_t Pages::Reclaim(size_t wanted) {
  if (idle_.empty()) return 0;
  backing_.Settle();
  size_t reclaimed = 0;
  while (reclaimed < wanted && !idle_.empty()) {
    Range pages = *idle_.From(backing_.addresses.start);
    // From the end, since first fit comes back to the start of a hole.
    size_t size = std::min(pages.size, wanted - reclaimed);
    pages = {pages.end() - size, size};
    backing_.Decommit(pages);
    idle_.Remove(pages);
    reclaimed += size;
  }
  reserved_ -= reclaimed;
  return reclaimed;
}

}  // namespace shoehorn
