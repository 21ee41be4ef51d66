// Replaces a held frame's parts with copies, a step at a time, as Connection::detach_some must. Not
// thread-safe.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <utility>

#include <tensorcall/frame.h>

namespace tensorcall::transport {

// Bounds the work in one call of a connection, and so the wait of a small frame. The margin lets a tensor of
// a round size go in one step together with its headers.
inline constexpr std::size_t kCopyStep = (std::size_t{1} << 20) + (std::size_t{64} << 10);

class PartCopier {
 public:
  // Gets the same parts each time, and copies those whose buffer is `wanted`. Returns whether it is done.
  // Each copy keeps its original, whose owner must not be released under a link's lock.
  template <class Wanted>
  bool step(std::span<Frame::Part> parts, Wanted wanted) {
    for (std::size_t left = kCopyStep; next_ != parts.size(); ++next_) {
      Buffer& original = parts[next_].buffer;
      if (!wanted(original)) continue;
      if (copy_.storage() == nullptr) copy_ = Buffer::allocate(original.size());
      const std::size_t size = std::min(left, original.size() - copied_);
      std::copy_n(original.data() + copied_, size, copy_.data() + copied_);
      left -= size;
      copied_ += size;
      if (copied_ != original.size()) return false;
      const auto both = std::make_shared<std::pair<Buffer, Buffer>>(std::exchange(copy_, {}), original);
      original = Buffer::adopt(both->first.data(), std::exchange(copied_, 0), both);
    }
    return true;
  }

 private:
  std::size_t next_ = 0;
  Buffer copy_;
  std::size_t copied_ = 0;
};

}  // namespace tensorcall::transport
