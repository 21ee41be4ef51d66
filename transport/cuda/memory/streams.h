// The current streams of one thread at one moment. Each is looked up once, since that may mean asking Python.
#pragma once

#include <functional>
#include <span>
#include <utility>

#include <fmt/core.h>

#include <tensorcall/detail/small_vector.h>

#include "transport/cuda/gpu.h"

namespace tensorcall::transport::cuda {

// Gets a GPU's index.
using FindStream = std::function<Stream(int)>;

class CurrentStreams {
 public:
  explicit CurrentStreams(const FindStream& find) noexcept : find_(find) {}

  Stream on(Gpu& gpu) {
    for (const auto& [each, stream] : found_) {
      if (each == &gpu) return stream;
    }
    Stream stream = find_(gpu.index());
    if (gpu.is_capturing(stream)) {
      throw DeviceError(fmt::format(
          "the current stream of cuda:{} is capturing a graph, which cannot hold a call", gpu.index()));
    }
    return found_.emplace_back(&gpu, stream).second;
  }

  // In the order of the first calls of `on`.
  std::span<const std::pair<Gpu*, Stream>> found() const noexcept { return found_; }

 private:
  const FindStream& find_;
  detail::SmallVector<std::pair<Gpu*, Stream>, 1> found_;
};

}  // namespace tensorcall::transport::cuda
