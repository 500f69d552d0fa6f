#include "range_index.h"

namespace shoehorn {

Range RangeIndex::Add(Range range) {
  Path previous, next;
  Seek(range.start, previous);
  std::copy_n(previous.nodes, height_ + 1, next.nodes);
  std::copy_n(previous.slots, height_ + 1, next.slots);
  bool joins_next = Advance(next) && next.member().start == range.end();
  if (joins_next) range.size += next.member().size;
  if (previous.slots[0] >= 0 && previous.member().end() == range.start) {
    range = {previous.member().start, previous.member().size + range.size};
    Set(previous, range);
    if (joins_next) Drop(next);
  } else if (joins_next) {
    Set(next, range);
  } else {
    InsertAfter(previous, 0, range, nullptr);
  }
  return range;
}

std::optional<Range> RangeIndex::Remove(Range range) {
  Path path;
  Seek(range.start, path);
  if (path.slots[0] < 0 || path.member().end() < range.end()) return std::nullopt;
  Range member = path.member();
  Cut(path, range);
  return member;
}

bool RangeIndex::Erase(Range range) {
  for (bool erased = false;; erased = true) {
    Path path;
    Seek(range.end() - 1, path);
    if (path.slots[0] < 0 || path.member().end() <= range.start) return erased;
    Range part = Intersection(path.member(), range);
    Cut(path, part);
    if (part.start == range.start) return true;
  }
}

void RangeIndex::Clear() {
  Delete(root_, height_);
  root_ = new Node;
  height_ = 0;
}

std::optional<Range> RangeIndex::TakeFirstFit(size_t size) {
  Path path;
  if (!SeekFit(size, path)) return std::nullopt;
  Range member = path.member();
  Cut(path, {member.start, size});
  return member;
}

std::optional<Range> RangeIndex::From(size_t address) const {
  Path path;
  Seek(address, path);
  bool is_inside = path.slots[0] >= 0 && path.member().end() > address;
  return is_inside || Advance(path) ? std::optional(path.member()) : std::nullopt;
}

std::vector<Range> RangeIndex::Overlaps(Range range) const {
  std::vector<Range> parts;
  for (auto member = From(range.start); member; member = From(member->end())) {
    Range part = Intersection(*member, range);
    if (!part.size) break;
    parts.push_back(part);
  }
  return parts;
}

std::vector<Range> RangeIndex::Gaps(Range range) const {
  std::vector<Range> gaps;
  size_t at = range.start;
  for (Range part : Overlaps(range)) {
    if (part.start > at) gaps.push_back({at, part.start - at});
    at = part.end();
  }
  if (at < range.end()) gaps.push_back({at, range.end() - at});
  return gaps;
}

size_t RangeIndex::Node::Largest() const {
  size_t largest = 0;
  for (int slot = 0; slot < count; ++slot) largest = std::max(largest, entries[slot].size);
  return largest;
}

void RangeIndex::Delete(Node* node, int level) {
  for (int slot = 0; level && slot < node->count; ++slot) Delete(node->below[slot], level - 1);
  delete node;
}

void RangeIndex::Seek(size_t address, Path& path) const {
  Node* node = root_;
  for (int level = height_;; --level) {
    // Counting has no branch to mispredict, and loads the node's cache lines all at once.
    int slot = -1;
    for (int other = 0; other < node->count; ++other) slot += node->entries[other].start <= address;
    path.nodes[level] = node;
    path.slots[level] = level ? std::max(slot, 0) : slot;
    if (!level) return;
    node = node->below[path.slots[level]];
  }
}

bool RangeIndex::SeekFit(size_t size, Path& path) const {
  Node* node = root_;
  for (int level = height_;; --level) {
    int slot = 0;
    while (slot < node->count && node->entries[slot].size < size) ++slot;
    if (slot == node->count) return false;
    path.nodes[level] = node;
    path.slots[level] = slot;
    if (!level) return true;
    node = node->below[slot];
  }
}

bool RangeIndex::Advance(Path& path) const {
  int level = 0;
  while (path.slots[level] + 1 == path.nodes[level]->count) {
    if (level++ == height_) return false;
  }
  for (++path.slots[level]; level; --level) {
    path.nodes[level - 1] = path.nodes[level]->below[path.slots[level]];
    path.slots[level - 1] = 0;
  }
  return true;
}

// Tells the branches above a node that it has changed.
void RangeIndex::Refresh(const Path& path, int level) {
  for (; level < height_; ++level) {
    Range& known = path.nodes[level + 1]->entries[path.slots[level + 1]];
    Range summary = path.nodes[level]->Summary();
    if (known.start == summary.start && known.size == summary.size) return;
    known = summary;
  }
}

void RangeIndex::Set(const Path& path, Range range) {
  path.member() = range;
  Refresh(path, 0);
}

void RangeIndex::InsertAfter(const Path& path, int level, Range range, Node* below) {
  Node *node = path.nodes[level], *upper = nullptr, *into = node;
  int slot = path.slots[level] + 1;
  if (node->count == kWidth) {
    upper = new Node;
    upper->count = node->count = kWidth / 2;
    std::copy_n(node->entries + kWidth / 2, kWidth / 2, upper->entries);
    if (level) std::copy_n(node->below + kWidth / 2, kWidth / 2, upper->below);
    if (slot > kWidth / 2) {
      into = upper;
      slot -= kWidth / 2;
    }
  }
  int count = into->count++;
  std::copy_backward(into->entries + slot, into->entries + count, into->entries + count + 1);
  into->entries[slot] = range;
  if (level) {
    std::copy_backward(into->below + slot, into->below + count, into->below + count + 1);
    into->below[slot] = below;
  }

  if (!upper) return Refresh(path, level);
  if (level == height_) {
    root_ = new Node{2, {node->Summary(), upper->Summary()}, {node, upper}};
    ++height_;
  } else {
    path.nodes[level + 1]->entries[path.slots[level + 1]] = node->Summary();
    InsertAfter(path, level + 1, upper->Summary(), upper);
  }
}

void RangeIndex::Drop(const Path& path) {
  int level = 0;
  for (; level < height_ && path.nodes[level]->count == 1; ++level) delete path.nodes[level];
  Node* node = path.nodes[level];
  int slot = path.slots[level], count = node->count--;
  std::copy(node->entries + slot + 1, node->entries + count, node->entries + slot);
  if (level) std::copy(node->below + slot + 1, node->below + count, node->below + slot);
  Refresh(path, level);
  for (; height_ && root_->count == 1; --height_) {
    Node* only = root_->below[0];
    delete root_;
    root_ = only;
  }
}

void RangeIndex::Cut(const Path& path, Range range) {
  Range member = path.member();
  Range before{member.start, range.start - member.start};
  Range after{range.end(), member.end() - range.end()};
  if (!before.size && !after.size) return Drop(path);
  Set(path, before.size ? before : after);
  if (before.size && after.size) InsertAfter(path, 0, after, nullptr);
}

}  // namespace shoehorn
