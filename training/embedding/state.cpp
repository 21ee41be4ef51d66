#include "training/embedding/state.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "training/embedding/held_table.h"
#include "training/layout.h"

namespace tensorcall::training {
namespace {

constexpr std::string_view kStepName = "step";

ArrayRange range_of(TableState which, const TableSpec& spec) {
  return which == TableState::weight ? ArrayRange{0, 1} : ArrayRange{1, spec.arrays().size()};
}

Tensor entry_of(const TensorDict& state, std::string_view name, DType dtype, const Shape& shape,
                const Service& service) {
  const auto found =
      std::ranges::find_if(state.tensors, [&](const auto& each) { return each.first == name; });
  if (found == state.tensors.end()) misuse("this state has no '{}', which {} needs", name, service.title());
  const Tensor& tensor = found->second;
  if (tensor.dtype() != dtype || tensor.shape() != shape) {
    misuse("for {}, '{}' must be {} of shape ({}), and is {} of shape ({})", service.title(), name,
           to_string(dtype), fmt::join(shape, ", "), to_string(tensor.dtype()),
           fmt::join(tensor.shape(), ", "));
  }
  return dense_on_host(tensor, name);
}

}  // namespace

TensorDict read_state(const Service& service, const TableSpec& spec, TableState which) {
  const ArrayRange range = range_of(which, spec);
  TensorDict state;
  if (range.begin == range.end) return state;
  for (std::size_t i = range.begin; i != range.end; ++i)
    state.tensors.emplace_back(spec.arrays()[i], Tensor::empty({spec.rows, spec.dim}, DType::float32));
  HeldTable table(service, spec);
  require_whole(table.hold(), service.title());
  const std::int64_t rows = table.rows_per_piece();
  for (std::int64_t first = 0; first < spec.rows; first += rows) {
    auto whole = state.tensors.begin();
    for (const Tensor& piece : table.read(first, std::min(first + rows, spec.rows), range))
      std::copy_n(piece.data<float>(), piece.numel(), whole++->second.data<float>() + first * spec.dim);
  }
  if (which == TableState::optimizer)
    state.tensors.emplace_back(kStepName, Tensor::from(std::vector{table.steps()}, Shape{}));
  return state;
}

void write_state(const Service& service, const TableSpec& spec, TableState which, const TensorDict& state) {
  const ArrayRange range = range_of(which, spec);
  if (range.begin == range.end) return;
  std::vector<Tensor> arrays;
  for (std::size_t i = range.begin; i != range.end; ++i)
    arrays.push_back(entry_of(state, spec.arrays()[i], DType::float32, {spec.rows, spec.dim}, service));
  std::optional<std::int64_t> steps;
  if (which == TableState::optimizer) {
    steps = *entry_of(state, kStepName, DType::int64, {}, service).data<std::int64_t>();
    if (*steps < 0) misuse("'{}' is {}, but must not be negative", kStepName, *steps);
  }

  HeldTable table(service, spec);
  const RowState before = table.hold();
  if (which == TableState::optimizer) require_whole(before, service.title());
  // What is left of the optimizer's state is only a part, so it starts afresh on all servers.
  if (before != RowState::whole) {
    table.reset();
    steps = 0;
  }
  const std::int64_t rows = table.rows_per_piece();
  for (std::int64_t first = 0; first < spec.rows; first += rows) {
    const Shape shape{std::min(rows, spec.rows - first), spec.dim};
    std::vector<Tensor> piece;
    piece.reserve(arrays.size());
    for (const Tensor& array : arrays)
      piece.push_back(Tensor::view(array.data<float>() + first * spec.dim, shape));
    table.write(first, piece, range.begin);
  }
  table.finish_writing(steps.value_or(table.steps()));
}

void reset_state(const Service& service, const TableSpec& spec) {
  HeldTable table(service, spec);
  table.hold();
  table.reset();
  table.finish_writing(0);
}

}  // namespace tensorcall::training
