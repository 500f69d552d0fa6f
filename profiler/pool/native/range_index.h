// A set of disjoint byte ranges that finds the first one of a given size in O(log n).
//
// It is a treap ordered by address, in which each node also knows the largest range below it
// (Brent, "Efficient implementation of the first-fit strategy", 1989).
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

namespace shoehorn {

struct Range {
  size_t start, size;
  size_t end() const { return start + size; }
};

class RangeIndex {
 public:
  // Adds a range that overlaps no other, and joins it to those that it touches.
  void Add(Range range);
  // Takes out a range that lies within one member.
  void Remove(Range range);

  bool Contains(Range range) const;
  std::optional<Range> FirstFit(size_t size) const;
  std::optional<Range> LastFit(size_t size) const;
  // The first member that ends after `address`.
  std::optional<Range> From(size_t address) const;
  size_t Largest() const { return Largest(root_); }

 private:
  struct Node;
  using Tree = std::unique_ptr<Node>;
  struct Node {
    Range range;
    size_t largest;
    uint64_t priority;
    Tree below[2];
  };

  static size_t Largest(const Tree& tree) { return tree ? tree->largest : 0; }
  static void Refresh(Node& node);
  static void Lift(Tree& tree, int side);
  static void Replace(Tree& tree, size_t start, Range range);
  static void Erase(Tree& tree, size_t start);
  void Insert(Tree& tree, Range range);
  std::optional<Range> Fit(size_t size, int preferred_side) const;

  Tree root_;
  uint64_t random_ = 1;
};

}  // namespace shoehorn
