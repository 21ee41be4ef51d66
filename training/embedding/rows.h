// The loops over rows of `dim` floats. In a large table nearly every row misses the cache, so they fetch
// ahead. Row numbers must be in range. They keep no state.
#pragma once

#include <cstddef>
#include <span>

#include <tensorcall/tensor.h>

#include "training/embedding/spec.h"

namespace tensorcall::training {

using RowNumbers = std::span<const Row>;

// out[i] = table[rows[i]]
void gather_rows(const float* table, RowNumbers rows, std::size_t dim, float* out) noexcept;
// table[rows[i]] = values[i]
void scatter_rows(float* table, RowNumbers rows, std::size_t dim, const float* values) noexcept;
// table[rows[i]] += factor * values[i * stride]
void add_rows(float* table, RowNumbers rows, std::size_t dim, const float* values, std::ptrdiff_t stride,
              float factor) noexcept;
// The same with a factor of 1, for a tensor with a row for each of `rows`. One that is expanded, as the
// gradient of a sum is, is read where it lies.
void add_rows(float* table, RowNumbers rows, const Tensor& values);

// Throws UsageError for an infinity or a NaN, which would stay in its row for good.
void require_finite(std::span<const float> gradients);

// For these, `rows` must be distinct.
struct StepSize {
  float lr;
  float eps;
  // Of the gradients.
  float scale;
};
void adagrad_rows(float* weight, float* sum, RowNumbers rows, std::size_t dim, const float* gradients,
                  StepSize step) noexcept;
// The rates are 1 - beta. Bias correction is part of `step.lr`.
void adam_rows(float* weight, float* mean, float* square, RowNumbers rows, std::size_t dim,
               const float* gradients, StepSize step, float mean_rate, float square_rate) noexcept;

}  // namespace tensorcall::training
