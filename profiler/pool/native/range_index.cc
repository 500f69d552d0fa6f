#include "range_index.h"

#include <algorithm>

namespace shoehorn {

void RangeIndex::Add(Range range) {
  auto next = From(range.start);
  auto previous = range.start ? From(range.start - 1) : std::nullopt;
  bool joins_next = next && next->start == range.end();
  bool joins_previous = previous && previous->end() == range.start;
  if (joins_next) range.size += next->size;
  if (joins_previous) {
    if (joins_next) Erase(root_, next->start);
    Replace(root_, previous->start, {previous->start, previous->size + range.size});
  } else if (joins_next) {
    Replace(root_, next->start, range);
  } else {
    Insert(root_, range);
  }
}

void RangeIndex::Remove(Range range) {
  Range member = *From(range.start);
  Range before{member.start, range.start - member.start};
  Range after{range.end(), member.end() - range.end()};
  if (!before.size && !after.size) return Erase(root_, member.start);
  Replace(root_, member.start, before.size ? before : after);
  if (before.size && after.size) Insert(root_, after);
}

bool RangeIndex::Contains(Range range) const {
  auto member = From(range.start);
  return member && member->start <= range.start && range.size <= member->end() - range.start;
}

std::optional<Range> RangeIndex::FirstFit(size_t size) const { return Fit(size, 0); }

std::optional<Range> RangeIndex::LastFit(size_t size) const { return Fit(size, 1); }

std::optional<Range> RangeIndex::Fit(size_t size, int preferred_side) const {
  if (!size || Largest() < size) return std::nullopt;
  for (const Node* node = root_.get();;) {
    if (Largest(node->below[preferred_side]) >= size) {
      node = node->below[preferred_side].get();
    } else if (node->range.size >= size) {
      return node->range;
    } else {
      node = node->below[!preferred_side].get();
    }
  }
}

std::optional<Range> RangeIndex::From(size_t address) const {
  std::optional<Range> found;
  for (const Node* node = root_.get(); node;) {
    bool ends_after = node->range.end() > address;
    if (ends_after) found = node->range;
    node = node->below[!ends_after].get();
  }
  return found;
}

void RangeIndex::Refresh(Node& node) {
  node.largest = std::max({node.range.size, Largest(node.below[0]), Largest(node.below[1])});
}

// Rotates the child on `side` into its parent's place.
void RangeIndex::Lift(Tree& tree, int side) {
  Tree child = std::move(tree->below[side]);
  tree->below[side] = std::move(child->below[!side]);
  Refresh(*tree);
  child->below[!side] = std::move(tree);
  tree = std::move(child);
}

void RangeIndex::Insert(Tree& tree, Range range) {
  if (!tree) {
    random_ = random_ * 6364136223846793005u + 1442695040888963407u;
    tree.reset(new Node{range, range.size, random_, {}});
    return;
  }
  int side = range.start > tree->range.start;
  Insert(tree->below[side], range);
  if (tree->below[side]->priority > tree->priority) Lift(tree, side);
  Refresh(*tree);
}

void RangeIndex::Replace(Tree& tree, size_t start, Range range) {
  if (tree->range.start == start) {
    tree->range = range;
  } else {
    Replace(tree->below[start > tree->range.start], start, range);
  }
  Refresh(*tree);
}

void RangeIndex::Erase(Tree& tree, size_t start) {
  if (tree->range.start == start) {
    if (!tree->below[0] || !tree->below[1]) {
      Tree child = std::move(tree->below[!tree->below[0]]);
      tree = std::move(child);
      return;
    }
    Lift(tree, tree->below[1]->priority > tree->below[0]->priority);
  }
  Erase(tree->below[start > tree->range.start], start);
  Refresh(*tree);
}

}  // namespace shoehorn
