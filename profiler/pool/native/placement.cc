#include "placement.h"

#include <algorithm>
#include <vector>

namespace shoehorn {

void PlaceFirstFit(const Lifetime* blocks, size_t count, int64_t border, int64_t* offsets) {
  struct Placed {
    Lifetime block;
    int64_t offset;
  };
  // Lowest first. The border is a block of no size that always lives.
  std::vector<Placed> placed{{{0, INT64_MAX, 0}, border}};
  for (size_t index = 0; index < count; ++index) {
    const Lifetime& block = blocks[index];
    int64_t offset = 0;
    auto above = placed.begin();
    for (; above != placed.end() && above->offset < offset + block.size; ++above) {
      if (above->block.first <= block.last && above->block.last >= block.first) {
        offset = std::max(offset, above->offset + above->block.size);
      }
    }
    auto is_below = [](int64_t offset, const Placed& other) { return offset < other.offset; };
    placed.insert(std::upper_bound(placed.begin(), above, offset, is_below), {block, offset});
    offsets[index] = offset;
  }
}

}  // namespace shoehorn
