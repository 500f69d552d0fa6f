#pragma once

#include <functional>
#include <mutex>

namespace shoehorn {

// A mutex that is held across every fork, so that the child finds what it guards whole and
// unlocked. A thread holds only one of them at a time.
class ForkSafeMutex : public std::mutex {
 public:
  explicit ForkSafeMutex(std::function<void()> in_child = [] {});
  ~ForkSafeMutex();

 private:
  std::function<void()> in_child_;
};

}  // namespace shoehorn
