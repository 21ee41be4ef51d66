// Ranges of memory that are written from, or read into, front to back.
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

#include <tensorcall/detail/small_vector.h>

namespace tensorcall::transport {

class SpanQueue {
 public:
  bool empty() const noexcept { return bytes_ == 0; }
  std::size_t bytes() const noexcept { return bytes_; }
  std::span<const iovec> spans() const noexcept { return {spans_.data() + first_, spans_.size() - first_}; }

  void push(const void* data, std::size_t size) {
    if (size == 0) return;
    spans_.push_back({const_cast<void*>(data), size});
    bytes_ += size;
  }

  void clear() noexcept {
    spans_.clear();
    first_ = bytes_ = 0;
  }

  // Removes the first `count` bytes, showing them to `visit(data, size)` range by range.
  template <class Visit>
  void pop(std::size_t count, Visit&& visit) {
    bytes_ -= count;
    while (count != 0) {
      iovec& span = spans_[first_];
      auto* data = static_cast<std::byte*>(span.iov_base);
      const std::size_t size = std::min(count, span.iov_len);
      visit(data, size);
      span = {data + size, span.iov_len - size};
      count -= size;
      if (span.iov_len == 0) ++first_;
    }
    if (bytes_ == 0) clear();
  }

  // Copies the bytes from `offset` on, and leaves them.
  void peek(std::size_t offset, std::span<std::byte> destination) const {
    for (auto span = spans().begin(); !destination.empty(); ++span) {
      const std::size_t skipped = std::min(offset, span->iov_len);
      const std::size_t size = std::min(destination.size(), span->iov_len - skipped);
      std::memcpy(destination.data(), static_cast<const std::byte*>(span->iov_base) + skipped, size);
      destination = destination.subspan(size);
      offset -= skipped;
    }
  }

  void skip(std::size_t count) {
    pop(count, [](std::byte*, std::size_t) {});
  }
  void copy_to(std::byte* destination, std::size_t count) {
    pop(count, [&](std::byte* data, std::size_t size) {
      std::memcpy(destination, data, size);
      destination += size;
    });
  }
  void fill_from(const std::byte* source, std::size_t count) {
    pop(count, [&](std::byte* data, std::size_t size) {
      std::memcpy(data, source, size);
      source += size;
    });
  }

 private:
  detail::SmallVector<iovec, 6> spans_;
  std::size_t first_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace tensorcall::transport
