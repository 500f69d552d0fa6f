// The live bytes of an arena over a stretch of time, in bounded space.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace shoehorn {

// Each sample is the most bytes live during `stride` events, so the peak is always among them.
class Watch {
 public:
  static constexpr size_t kMostSamples = 2048;

  void Note(size_t live) {
    if (events_++ % stride_) {
      samples_.back() = std::max(samples_.back(), live);
      return;
    }
    if (samples_.size() == kMostSamples) Halve();
    samples_.push_back(live);
  }

  const std::vector<size_t>& samples() const { return samples_; }

 private:
  void Halve() {
    for (size_t i = 0; i < kMostSamples / 2; ++i) {
      samples_[i] = std::max(samples_[2 * i], samples_[2 * i + 1]);
    }
    samples_.resize(kMostSamples / 2);
    stride_ *= 2;
  }

  std::vector<size_t> samples_;
  size_t events_ = 0, stride_ = 1;
};

}  // namespace shoehorn
