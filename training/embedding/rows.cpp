#include "training/embedding/rows.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "training/service.h"
#include "training/vectorised.h"

namespace tensorcall::training {
namespace {

// In cache lines. Enough to keep a core's whole queue of misses busy.
constexpr std::size_t kFetchAhead = 48;
constexpr std::size_t kFloatsPerLine = 16;

// A constant width turns the loop over a row into a few instructions.
template <class F>
void with_width(std::size_t dim, F function) {
  switch (dim) {
    case 1:
      return function(std::integral_constant<std::size_t, 1>());
    case 4:
      return function(std::integral_constant<std::size_t, 4>());
    case 8:
      return function(std::integral_constant<std::size_t, 8>());
    case 16:
      return function(std::integral_constant<std::size_t, 16>());
    default:
      return function(dim);
  }
}

// Calls `visit(i, offset, width)` with the offset of each row, which it has fetched ahead in all `tables`.
template <class Visit, class... Tables>
void for_each_row(RowNumbers rows, std::size_t dim, Visit visit, const Tables*... tables) {
  with_width(dim, [&](auto width) {
    vectorised([=] {
      // The processor follows a longer row by itself.
      const std::size_t lines = std::min<std::size_t>((width + kFloatsPerLine - 1) / kFloatsPerLine, 4);
      const std::size_t ahead = kFetchAhead / (lines * sizeof...(tables));
      for (std::size_t i = 0; i != rows.size(); ++i) {
        if (i + ahead < rows.size()) {
          for (std::size_t line = 0; line != lines; ++line)
            (__builtin_prefetch(tables + rows[i + ahead] * width + line * kFloatsPerLine), ...);
        }
        visit(i, rows[i] * width, width);
      }
    });
  });
}

void add_row(float* __restrict row, const float* __restrict values, std::size_t width,
             float factor) noexcept {
#pragma omp simd
  for (std::size_t j = 0; j < width; ++j) row[j] += factor * values[j];
}

void add_along(float* table, RowNumbers& rows, const Tensor& values, const float* first, std::size_t axis) {
  const std::size_t last = values.shape().size() - 1;
  const std::int64_t count = axis == last ? 1 : values.shape()[axis];
  if (axis + 1 >= last) {
    add_rows(table, rows.first(count), values.shape()[last], first, values.strides()[axis], 1.0f);
    rows = rows.subspan(count);
    return;
  }
  for (std::int64_t i = 0; i != count; ++i)
    add_along(table, rows, values, first + i * values.strides()[axis], axis + 1);
}

}  // namespace

void gather_rows(const float* table, RowNumbers rows, std::size_t dim, float* out) noexcept {
  const auto copy = [=](std::size_t i, std::size_t at, auto width) {
    std::memcpy(out + i * width, table + at, width * sizeof(float));
  };
  for_each_row(rows, dim, copy, table);
}

void scatter_rows(float* table, RowNumbers rows, std::size_t dim, const float* values) noexcept {
  for (std::size_t i = 0; i != rows.size(); ++i) std::copy_n(values + i * dim, dim, table + rows[i] * dim);
}

void add_rows(float* table, RowNumbers rows, std::size_t dim, const float* values, std::ptrdiff_t stride,
              float factor) noexcept {
  const auto add = [=](std::size_t i, std::size_t at, auto width) {
    add_row(table + at, values + static_cast<std::ptrdiff_t>(i) * stride, width, factor);
  };
  for_each_row(rows, dim, add, table);
}

void add_rows(float* table, RowNumbers rows, const Tensor& values) {
  const std::int64_t dim = values.shape().back();
  if (values.is_contiguous()) return add_rows(table, rows, dim, values.data<float>(), dim, 1.0f);
  if (dim != 1 && values.strides().back() != 1) return add_rows(table, rows, values.clone());
  add_along(table, rows, values, values.data<float>(), 0);
}

void require_finite(std::span<const float> gradients) {
  int any_other = 0;
  vectorised([&] {
    int found = 0;
    for (const float each : gradients) found |= std::abs(each) <= std::numeric_limits<float>::max() ? 0 : 1;
    any_other = found;
  });
  if (any_other != 0) {
    misuse(
        "these gradients have an infinity or a NaN, so none of them was applied. Skip this batch, or look "
        "for an overflow in the loss");
  }
}

void adagrad_rows(float* weight, float* sum, RowNumbers rows, std::size_t dim, const float* gradients,
                  StepSize step) noexcept {
  const auto update = [=](std::size_t i, std::size_t at, std::size_t width) {
#pragma omp simd
    for (std::size_t j = 0; j < width; ++j) {
      const float gradient = step.scale * gradients[i * width + j];
      sum[at + j] += gradient * gradient;
      weight[at + j] -= step.lr * (gradient / (std::sqrt(sum[at + j]) + step.eps));
    }
  };
  for_each_row(rows, dim, update, weight, sum);
}

void adam_rows(float* weight, float* mean, float* square, RowNumbers rows, std::size_t dim,
               const float* gradients, StepSize step, float mean_rate, float square_rate) noexcept {
  const auto update = [=](std::size_t i, std::size_t at, std::size_t width) {
#pragma omp simd
    for (std::size_t j = 0; j < width; ++j) {
      const float gradient = step.scale * gradients[i * width + j];
      mean[at + j] += (gradient - mean[at + j]) * mean_rate;
      square[at + j] += (gradient * gradient - square[at + j]) * square_rate;
      weight[at + j] -= step.lr * (mean[at + j] / (std::sqrt(square[at + j]) + step.eps));
    }
  };
  for_each_row(rows, dim, update, weight, mean, square);
}

}  // namespace tensorcall::training
