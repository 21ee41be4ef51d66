// A state dict with the tensors of MobileNetV2: 314 of them, 14 MB. It is the same in every process.
#pragma once

#include <cstdint>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include <tensorcall/value.h>

namespace tensorcall::examples {

inline Value mobilenet_state_dict() {
  std::vector<Value::Entry> entries;
  const auto add = [&](const std::string& name, const Shape& shape, DType dtype = DType::float32) {
    Tensor tensor = Tensor::empty(shape, dtype);
    // Every tensor's words differ, so a mix-up shows.
    auto* words = static_cast<std::uint32_t*>(tensor.data());
    std::iota(words, words + tensor.nbytes() / sizeof *words,
              static_cast<std::uint32_t>(entries.size() << 22));
    entries.emplace_back(name, std::move(tensor));
  };
  const auto add_convolution = [&](int out, int in, int kernel) {
    const std::string layer = "features." + std::to_string(entries.size() / 6);
    add(layer + ".conv.weight", {out, in, kernel, kernel});
    for (const char* name : {"weight", "bias", "running_mean", "running_var"})
      add(layer + ".norm." + name, {out});
    add(layer + ".norm.num_batches_tracked", {}, DType::int64);
  };
  add_convolution(32, 3, 3);
  add_convolution(32, 1, 3);
  add_convolution(16, 32, 1);
  int in = 16;
  for (const int out : {24, 24, 32, 32, 32, 64, 64, 64, 64, 96, 96, 96, 160, 160, 160, 320}) {
    add_convolution(6 * in, in, 1);
    add_convolution(6 * in, 1, 3);
    add_convolution(out, 6 * in, 1);
    in = out;
  }
  add_convolution(1280, in, 1);
  add("classifier.weight", {1000, 1280});
  add("classifier.bias", {1000});
  return Value::ordered_dict(std::move(entries));
}

}  // namespace tensorcall::examples
