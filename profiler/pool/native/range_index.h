// A set of disjoint byte ranges that finds the first one of a given size in O(log n).
//
// It is a B+ tree ordered by address, in which each branch also knows the largest range below it
// (Brent, "Efficient implementation of the first-fit strategy", 1989). A node goes only when it is
// empty, which keeps the bound (Sen and Tarjan, "Deletion without rebalancing", 2009).
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace shoehorn {

struct Range {
  size_t start, size;
  size_t end() const { return start + size; }
};

inline Range Intersection(Range a, Range b) {
  size_t start = std::max(a.start, b.start), end = std::min(a.end(), b.end());
  return {start, end > start ? end - start : 0};
}

// `unit` is a power of two.
inline size_t RoundDown(size_t bytes, size_t unit) { return bytes & ~(unit - 1); }
inline size_t RoundUp(size_t bytes, size_t unit) { return RoundDown(bytes + unit - 1, unit); }

class RangeIndex {
 public:
  RangeIndex() : root_(new Node) {}
  RangeIndex(const RangeIndex&) = delete;
  ~RangeIndex() { Delete(root_, height_); }

  // Adds a range that overlaps no other, and joins it to those that it touches. Returns the whole.
  Range Add(Range range);
  // Takes out a range if it lies within one member, and returns what that member was.
  std::optional<Range> Remove(Range range);
  // Takes out whatever lies in the range. Returns whether anything did.
  bool Erase(Range range);
  void Clear();
  // Takes `size` bytes from the start of the first fit, and returns what that member was.
  std::optional<Range> TakeFirstFit(size_t size);

  // The first member that ends after `address`.
  std::optional<Range> From(size_t address) const;
  // The parts of `range` that are in the index, and those that aren't.
  std::vector<Range> Overlaps(Range range) const;
  std::vector<Range> Gaps(Range range) const;
  size_t Largest() const { return root_->Largest(); }
  bool empty() const { return !root_->count; }

 private:
  static constexpr int kWidth = 32, kMostLevels = 16;

  // A leaf's entries are members. A branch's have the lowest start and largest size below each.
  struct Node {
    int count = 0;
    Range entries[kWidth];
    Node* below[kWidth];

    size_t Largest() const;
    Range Summary() const { return {entries[0].start, Largest()}; }
  };

  // The path to an entry of a leaf, which is level 0. Slot -1 there lies before all members.
  struct Path {
    Node* nodes[kMostLevels];
    int slots[kMostLevels];

    Range& member() const { return nodes[0]->entries[slots[0]]; }
  };

  static void Delete(Node* node, int level);
  // Sets the path to the last member that starts at or before `address`.
  void Seek(size_t address, Path& path) const;
  bool SeekFit(size_t size, Path& path) const;
  bool Advance(Path& path) const;
  void Refresh(const Path& path, int level);
  void Set(const Path& path, Range range);
  void InsertAfter(const Path& path, int level, Range range, Node* below);
  void Drop(const Path& path);
  void Cut(const Path& path, Range range);

  Node* root_;
  int height_ = 0;
};

}  // namespace shoehorn
