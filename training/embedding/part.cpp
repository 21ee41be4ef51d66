#include "training/embedding/part.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <mutex>
#include <numbers>

#include "training/random.h"
#include "training/service.h"

namespace tensorcall::training {
namespace {

constexpr int kBitsPerDraw = 12;
using Quantiles = std::array<float, 1 << kBitsPerDraw>;

// Zeros, in huge pages: with small ones, each row would also miss the TLB.
Buffer map_table(std::size_t size) {
  if (size == 0) return {};
  void* memory = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED)
    throw Error(fmt::format("there is no memory for {} bytes of a table: give it more servers", size));
  const std::shared_ptr<void> owner(memory, [size](void* mapped) { ::munmap(mapped, size); });
  ::madvise(memory, size, MADV_HUGEPAGE);
  // A forked child, such as a DataLoader's, would have every update copy its page.
  ::madvise(memory, size, MADV_DONTFORK);
  return Buffer::adopt(memory, size, owner);
}

// Looking up one of these is ten times as fast as computing a normal variate.
Quantiles normal_quantiles(double deviation) {
  Quantiles quantiles;
  for (std::size_t i = 0; i != quantiles.size(); ++i) {
    const double share = (static_cast<double>(i) + 0.5) / quantiles.size();
    double x = 0;
    for (int newton = 0; newton != 12; ++newton) {
      const double density = std::exp(-x * x / 2) * std::numbers::inv_sqrtpi / std::numbers::sqrt2;
      x -= (std::erfc(-x / std::numbers::sqrt2) / 2 - share) / density;
    }
    quantiles[i] = static_cast<float>(deviation * x);
  }
  return quantiles;
}

void initialise(float* weight, const TableSpec& spec, std::int64_t server) {
  if (spec.init_std == 0) return;
  const Quantiles quantiles = normal_quantiles(spec.init_std);
  for (std::int64_t id = server; id < spec.rows; id += spec.server_count()) {
    Random random(spec.seed, id);
    std::uint64_t bits = 0;
    for (std::int64_t column = 0; column != spec.dim; ++column) {
      bits = column % 4 == 0 ? random.next() : bits >> kBitsPerDraw;
      *weight++ = quantiles[bits % quantiles.size()];
    }
  }
}

RowNumbers as_numbers(const Tensor& rows) {
  return {rows.data<Row>(), static_cast<std::size_t>(rows.numel())};
}

bool is_matrix(const Tensor& values, std::int64_t rows, std::int64_t dim) {
  return values.dtype() == DType::float32 && values.device().is_cpu() && values.is_contiguous() &&
         values.shape() == Shape{rows, dim};
}

}  // namespace

TablePart::TablePart(const TableSpec& spec, std::int64_t server)
    : optimizer_(spec.optimizer), server_(server), rows_(spec.rows_below(spec.rows, server)), dim_(spec.dim) {
  arrays_.resize(spec.arrays().size());
  for (Buffer& each : arrays_) each = map_table(rows_ * dim_ * sizeof(float));
  initialise(array(0), spec, server);
}

RowNumbers TablePart::numbers_in(const Tensor& rows) const {
  if (!rows.device().is_cpu() || !rows.is_contiguous()) misuse("row numbers must be dense, and on the CPU");
  const RowNumbers numbers = as_numbers(rows);
  Row highest = 0;
  for (const Row number : numbers) highest = std::max(highest, number);
  if (!numbers.empty() && highest >= rows_) misuse("this server has no row {}, but {} rows", highest, rows_);
  return numbers;
}

RowValues TablePart::checked(Tensor rows, Tensor values) const {
  if (!is_matrix(values, std::ssize(numbers_in(rows)), dim_)) misuse("the values do not fit their rows");
  return {std::move(rows), std::move(values)};
}

RowValues TablePart::checked_gradients(Tensor rows, Tensor values) const {
  RowValues gradients = checked(std::move(rows), std::move(values));
  require_finite({gradients.values.data<float>(), static_cast<std::size_t>(gradients.values.numel())});
  return gradients;
}

Tensor TablePart::pull(const Tensor& rows) const {
  const RowNumbers numbers = numbers_in(rows);
  Tensor values = Tensor::empty({numbers.size(), dim_}, DType::float32);
  const std::shared_lock lock(mutex_);
  gather_rows(array(0), numbers, dim_, values.data<float>());
  return values;
}

void TablePart::assign(const RowValues& rows) {
  const std::lock_guard lock(mutex_);
  scatter_rows(array(0), as_numbers(rows.rows), dim_, rows.values.data<float>());
}

void TablePart::step(std::span<const RowValues> gradients, double lr, double scale) {
  const std::lock_guard lock(mutex_);
  const auto count = static_cast<double>(++steps_);
  // It is linear, so the trainers' rows need not be matched up.
  if (optimizer_.kind == Optimizer::Kind::sgd) {
    for (const auto& [rows, values] : gradients)
      add_rows(array(0), as_numbers(rows), dim_, values.data<float>(), dim_, static_cast<float>(-lr * scale));
    return;
  }
  const auto [rows, values] = gradients.size() == 1 ? gradients.front() : merge(gradients);
  const bool is_adam = optimizer_.kind == Optimizer::Kind::adam;
  if (is_adam)
    lr *= std::sqrt(1 - std::pow(optimizer_.beta2, count)) / (1 - std::pow(optimizer_.beta1, count));
  const StepSize size{static_cast<float>(lr), static_cast<float>(*optimizer_.eps), static_cast<float>(scale)};
  if (!is_adam) return adagrad_rows(array(0), array(1), as_numbers(rows), dim_, values.data<float>(), size);
  adam_rows(array(0), array(1), array(2), as_numbers(rows), dim_, values.data<float>(), size,
            static_cast<float>(1 - optimizer_.beta1), static_cast<float>(1 - optimizer_.beta2));
}

RowValues TablePart::merge(std::span<const RowValues> gradients) {
  all_rows_.clear();
  for (const RowValues& each : gradients) {
    const RowNumbers numbers = as_numbers(each.rows);
    all_rows_.insert(all_rows_.end(), numbers.begin(), numbers.end());
  }
  index_.build(all_rows_, 1);
  const std::size_t count = index_.rows().size();
  sums_.assign(count * dim_, 0.0f);
  RowNumbers places = index_.places();
  for (const auto& [rows, values] : gradients) {
    add_rows(sums_.data(), places.first(rows.numel()), values);
    places = places.subspan(rows.numel());
  }
  return {Tensor::view(index_.rows().data(), {count}), Tensor::view(sums_.data(), {count, dim_})};
}

std::vector<Tensor> TablePart::read(std::int64_t first, std::int64_t count) const {
  if (first < 0 || count < 0 || count > rows_ - first) misuse("this server has only {} rows", rows_);
  const std::size_t row_bytes = dim_ * sizeof(float);
  std::vector<Tensor> slices;
  slices.reserve(arrays_.size());
  for (const Buffer& each : arrays_)
    slices.emplace_back(each.slice(first * row_bytes, count * row_bytes), DType::float32, Shape{count, dim_});
  return slices;
}

void TablePart::write(std::int64_t first, const std::vector<std::optional<Tensor>>& arrays) {
  if (arrays.size() != arrays_.size()) misuse("the rows do not fit");
  const std::lock_guard lock(mutex_);
  for (std::size_t i = 0; i != arrays.size(); ++i) {
    const std::optional<Tensor>& values = arrays[i];
    if (!values) continue;
    const std::int64_t count = values->numel() / dim_;
    if (!is_matrix(*values, count, dim_)) misuse("the rows do not fit");
    std::copy_n(values->data<float>(), values->numel(), read(first, count)[i].data<float>());
  }
}

void TablePart::reset(const TableSpec& spec) {
  const std::lock_guard lock(mutex_);
  for (std::size_t i = 0; i != arrays_.size(); ++i) std::fill_n(array(i), rows_ * dim_, 0.0f);
  initialise(array(0), spec, server_);
}

std::int64_t TablePart::steps() const {
  const std::shared_lock lock(mutex_);
  return steps_;
}

void TablePart::set_steps(std::int64_t steps) {
  const std::lock_guard lock(mutex_);
  steps_ = steps;
}

}  // namespace tensorcall::training
