#include "serde/file/records.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "core/values/strided.h"
#include "serde/file/system.h"
#include "serde/torch/names.h"

namespace tensorcall::serde::file {
namespace {

using detail::TensorBody;

bool is_dense(const TensorBody& tensor) noexcept { return tensor.layout != detail::Layout::scattered; }

// For strides from zero up. It is also true of axes that interleave without meeting.
bool may_overlap_itself(const TensorBody& tensor) {
  if (is_dense(tensor)) return false;
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t i = 0; i != tensor.shape.size(); ++i) {
    if (tensor.shape[i] != 1) axes.emplace_back(tensor.strides[i], tensor.shape[i]);
  }
  std::ranges::sort(axes);
  std::int64_t reach = 1;
  for (const auto& [stride, extent] : axes) {
    if (stride < reach) return true;
    reach += (extent - 1) * stride;
  }
  return false;
}

// PyTorch has no negative strides. NumPy's broadcast views are read-only, and what is loaded is not, so a
// write to one element would change others.
bool can_be_a_view(const TensorBody& tensor) {
  if (tensor.numel == 0 || std::ranges::any_of(tensor.strides, [](auto stride) { return stride < 0; }))
    return false;
  return (tensor.traits & detail::kNumpy) == 0 || !may_overlap_itself(tensor);
}

// Marks the tensor's elements as used. Returns whether one was marked already, or occurs twice.
bool mark(const TensorBody& tensor, Record& record) {
  constexpr std::size_t kUnitsPerCheck = std::size_t{1} << 20;
  bool overlaps = false;
  std::size_t unchecked = 0;
  const auto mark_run = [&](const std::byte* run, std::size_t bytes) {
    const auto first = record.used.begin() + (run - record.memory.data()) / std::ptrdiff_t(record.unit);
    const auto last = first + static_cast<std::ptrdiff_t>(bytes / record.unit);
    overlaps = overlaps || std::find(first, last, true) != last;
    std::fill(first, last, true);
    if ((unchecked += bytes / record.unit) < kUnitsPerCheck) return;
    unchecked = 0;
    check_interruption();
  };
  if (is_dense(tensor)) {
    mark_run(tensor.data, tensor.nbytes);
    return overlaps;
  }
  // A broadcast axis may be of any length, and adds no element.
  Shape shape = tensor.shape;
  for (std::size_t i = 0; i != shape.size(); ++i) {
    if (tensor.strides[i] == 0 && std::exchange(shape[i], 1) != 1) overlaps = true;
  }
  const TensorBody distinct(Buffer(tensor.buffer), tensor.dtype, shape, tensor.strides);
  const core::Runs runs(distinct);
  runs.for_each([&](const std::byte* run) { mark_run(run, runs.run_bytes()); });
  return overlaps;
}

// One record for all of them, or nothing if they have no element in common.
std::optional<Record> common_record(std::span<const TensorBody* const> tensors, ByteSpan memory) {
  Record record{.memory = memory};
  const auto is_base = [&](const TensorBody* each) {
    return is_dense(*each) && each->nbytes == memory.size();
  };
  if (std::ranges::any_of(tensors, is_base) ||
      std::ranges::all_of(tensors, [](const TensorBody* each) { return is_dense(*each); }))
    return record;
  record.unit = 0;
  for (const TensorBody* each : tensors) {
    const auto offset = static_cast<std::size_t>(each->data - memory.data());
    record.unit = std::gcd(record.unit, std::gcd(offset, element_size(each->dtype)));
  }
  record.used.resize(memory.size() / record.unit);
  bool overlap = false;
  for (const TensorBody* each : tensors) overlap |= mark(*each, record);
  return overlap ? std::optional(std::move(record)) : std::nullopt;
}

}  // namespace

TorchWriter::Place Records::place_of(const TensorBody& tensor) {
  const auto [known, is_new] = numbers_.try_emplace(&tensor);
  if (is_new) known->second = views_.add(tensor);
  if (known->second == places_.size()) {
    places_.push_back(
        {.record = records_.size(), .record_bytes = tensor.nbytes, .is_gathered = !is_dense(tensor)});
    records_.push_back(is_dense(tensor) ? Record{.memory = tensor.buffer.bytes()}
                                        : Record{.gathered = &tensor});
  }
  return places_[known->second];
}

bool Records::join_overlapping() {
  std::vector<std::size_t> views;
  for (std::size_t number = 0; number != views_.size(); ++number) {
    if (can_be_a_view(views_[number])) views.push_back(number);
  }
  const auto start = [&](std::size_t view) { return reinterpret_cast<std::uintptr_t>(views_[view].data); };
  const auto end = [&](std::size_t view) { return start(view) + views_[view].buffer.size(); };
  std::ranges::stable_sort(views, {}, start);
  bool has_moved = false;
  for (std::span<const std::size_t> rest = views; !rest.empty();) {
    std::size_t count = 1;
    std::uintptr_t reach = end(rest[0]);
    for (; count != rest.size() && start(rest[count]) < reach; ++count)
      reach = std::max(reach, end(rest[count]));
    if (count > 1 || may_overlap_itself(views_[rest[0]]))
      has_moved |= join(rest.first(count), {views_[rest[0]].data, reach - start(rest[0])});
    rest = rest.subspan(count);
  }
  if (has_moved) drop_unused();
  return has_moved;
}

bool Records::join(std::span<const std::size_t> views, ByteSpan memory) {
  std::vector<const TensorBody*> tensors;
  for (const std::size_t view : views) tensors.push_back(&views_[view]);
  std::optional<Record> record = common_record(tensors, memory);
  if (!record) return false;

  // Offsets count elements, so the record must start a whole number of the widest before those.
  const auto width = [](const TensorBody* each) { return element_size(each->dtype); };
  const auto offset = [&](const TensorBody* each) {
    return static_cast<std::size_t>(each->data - memory.data());
  };
  const TensorBody* widest = *std::ranges::max_element(tensors, {}, width);
  record->padding = -offset(widest) % width(widest);
  const bool is_mixed =
      std::ranges::any_of(tensors, [&](const TensorBody* each) { return each->dtype != widest->dtype; });
  const std::size_t number = places_[views[0]].record;
  for (const std::size_t view : views) {
    const TensorBody* tensor = &views_[view];
    const std::size_t at = record->padding + offset(tensor);
    if (at % width(tensor) != 0 || (is_mixed && is_quantized(tensor->dtype))) {
      refuse("tensors of {} and {} share memory in a way that a file cannot describe: clone one of them",
             to_string(tensor->dtype), to_string(widest->dtype));
    }
    places_[view] = {.record = number,
                     .record_bytes = record->size(),
                     .offset = static_cast<std::int64_t>(at / width(tensor)),
                     .is_untyped = is_mixed};
  }
  records_[number] = std::move(*record);
  return true;
}

// Numbers the rest in the order of their first use, as torch.save does.
void Records::drop_unused() {
  std::vector<Record> old = std::exchange(records_, {});
  std::unordered_map<std::size_t, std::size_t> renumbered;
  for (TorchWriter::Place& place : places_) {
    const auto [number, is_new] = renumbered.try_emplace(place.record, records_.size());
    if (is_new) records_.push_back(std::move(old[place.record]));
    place.record = number->second;
  }
}

}  // namespace tensorcall::serde::file
