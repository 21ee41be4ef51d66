// The weighted mean of models, each folded in as it comes. It holds one model however many are added. Any
// thread may use it. See docs/federated.md.
#pragma once

#include <cstdint>
#include <memory>

#include <tensorcall/detail/export.h>
#include <tensorcall/training/tensor_dict.h>

namespace tensorcall::training {

// What becomes of integer and bool tensors, such as BatchNorm's count of batches.
enum class Integers : std::uint8_t {
  max,
  // The weighted mean, rounded to the nearest.
  mean,
};

// Half precision is accumulated in float32. An element on which all agree comes out bit for bit.
class TENSORCALL_API Average {
 public:
  explicit Average(Integers integers = Integers::max);
  Average(Average&&) noexcept;
  Average& operator=(Average&&) noexcept;
  ~Average();

  // Adds a model with this weight. Throws UsageError, and changes nothing, if the weight is negative or the
  // names, dtypes or shapes differ from those of the first model. A weight of 0 has no effect on the result.
  void add(const TensorDict& model, double weight = 1.0);
  // Returns the mean in new tensors, with the first model's metadata. Throws UsageError if no weight has been
  // added.
  TensorDict result() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tensorcall::training
