// tests/python/test_average.py checks every dtype against PyTorch.

#include <tensorcall/training/average.h>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

training::TensorDict model_with(float weight, Int count) {
  return {{{"weight", Tensor::from(std::vector<float>(37, weight), {37})},
           {"count", Tensor::from(std::vector{count}, {})}}};
}

TEST(Average, FoldsInModelsFromManyThreads) {
  training::Average average;
  in_parallel(4,
              [&](int thread) { average.add(model_with(static_cast<float>(thread), -1 - thread), thread); });
  const training::TensorDict mean = average.result();
  EXPECT_FLOAT_EQ(mean.tensors.at(0).second.data<float>()[36], 14.0f / 6);
  EXPECT_EQ(*mean.tensors.at(1).second.data<Int>(), -2);
}

TEST(Average, TheMeanOfIntegersIsExactAtTheirLimits) {
  for (const Int limit : {INT64_MAX, INT64_MIN}) {
    training::Average average(training::Integers::mean);
    for (const double weight : {0.1, 0.7, 3.0}) average.add(model_with(0, limit), weight);
    EXPECT_EQ(*average.result().tensors.at(1).second.data<Int>(), limit);
  }
}

}  // namespace
}  // namespace tensorcall::test
