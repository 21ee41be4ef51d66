// A state dict with the names, shapes and dtypes of torchvision's MobileNetV2: 314 tensors, 14 MB.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <tensorcall/tensorcall.h>

// Its elements are pseudo-random, and the same in every process.
class MobileNet {
 public:
  MobileNet() {
    struct Stage {
      int expansion, channels, blocks;
    };
    add_convolution("features.0.0", "features.0.1", {32, 3, 3, 3});
    int channels = 32;
    int index = 1;
    for (const Stage stage : std::initializer_list<Stage>{
             {1, 16, 1}, {6, 24, 2}, {6, 32, 3}, {6, 64, 4}, {6, 96, 3}, {6, 160, 3}, {6, 320, 1}}) {
      for (int block = 0; block < stage.blocks; ++block) {
        add_block(index++, channels, channels * stage.expansion, stage.channels);
        channels = stage.channels;
      }
    }
    add_convolution("features.18.0", "features.18.1", {1280, channels, 1, 1});
    add("classifier.1.weight", {1000, 1280});
    add("classifier.1.bias", {1000});
  }

  tensorcall::Value state_dict() const { return tensorcall::Value::dict(entries_); }

 private:
  // An inverted residual: expand, filter each channel, project.
  void add_block(int index, int in, int hidden, int out) {
    const auto name = [&](int layer) {
      return "features." + std::to_string(index) + ".conv." + std::to_string(layer);
    };
    const int filter = hidden == in ? 0 : 1;
    if (filter != 0) add_convolution(name(0) + ".0", name(0) + ".1", {hidden, in, 1, 1});
    add_convolution(name(filter) + ".0", name(filter) + ".1", {hidden, 1, 3, 3});
    add_convolution(name(filter + 1), name(filter + 2), {out, hidden, 1, 1});
  }

  void add_convolution(const std::string& name, const std::string& norm, const tensorcall::Shape& shape) {
    add(name + ".weight", shape);
    for (const char* part : {".weight", ".bias", ".running_mean", ".running_var"})
      add(norm + part, {shape[0]});
    entries_.emplace_back(norm + ".num_batches_tracked", tensorcall::Tensor::from<std::int64_t>({1000}, {}));
  }

  void add(const std::string& name, const tensorcall::Shape& shape) {
    auto tensor = tensorcall::Tensor::empty(shape, tensorcall::DType::float32);
    std::uniform_real_distribution<float> weight;
    std::generate_n(tensor.data<float>(), tensor.numel(), [&] { return weight(random_); });
    entries_.emplace_back(name, std::move(tensor));
  }

  std::minstd_rand random_;
  std::vector<tensorcall::Value::Entry> entries_;
};
