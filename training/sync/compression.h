// Decides, within one version, whether chunks that have changed all over are worth compressing: they are if
// the link would take longer for the bytes that this saves than it takes.
#pragma once

#include <cstddef>

namespace tensorcall::training {

class Compression {
 public:
  // The link's rate is in bytes a second, or 0 if it is not known.
  Compression(bool is_forced, double link_rate) noexcept : is_forced_(is_forced), link_rate_(link_rate) {}

  // For the next chunk.
  bool is_worth_trying() noexcept {
    if (is_forced_) return true;
    if (link_rate_ == 0 || link_rate_ > kFasterThanAnyCodec) return false;
    // The receiver takes about as long again to expand it.
    return saved_ / link_rate_ > 2 * seconds_ || asked_++ % kSampleEvery == 0;
  }
  void on_tried(std::size_t saved_bytes, double seconds) noexcept {
    saved_ += static_cast<double>(saved_bytes);
    seconds_ += seconds;
  }

 private:
  static constexpr double kFasterThanAnyCodec = 500e6;
  static constexpr std::size_t kSampleEvery = 64;

  const bool is_forced_;
  const double link_rate_;
  std::size_t asked_ = 0;
  double saved_ = 0;
  double seconds_ = 0;
};

}  // namespace tensorcall::training
