#include "python/native/training/runs.h"

#include <algorithm>
#include <bit>

#include "python/native/memory/streams.h"
#include "python/native/training/bindings.h"

namespace tensorcall::python {
namespace {

nb::list to_list(const Shape& shape) {
  nb::list list;
  for (const std::int64_t each : shape) list.append(each);
  return list;
}

}  // namespace

nb::tuple Runs::at(std::size_t index) const {
  if (index >= runs_.size()) throw nb::index_error();
  const auto& run = runs_[index];
  return nb::make_tuple(run.tensor, to_list(run.start), to_list(run.extent), run.at);
}

nb::slice Runs::tensors() const {
  const auto [first, last] = std::ranges::minmax_element(runs_, {}, &detail::Accelerator::Run::tensor);
  return {first->tensor, last->tensor + 1};
}

bool Runs::copy(int gpu, std::uintptr_t window, bool to_window) const {
  std::vector<core::DeviceCopy> copies;
  copies.reserve(runs_.size());
  for (const auto& run : runs_) {
    const std::span own = run.elements;
    if (own.empty() || own.data() == nullptr) return false;
    auto* const slot = std::bit_cast<std::byte*>(window + run.at);
    copies.push_back({to_window ? slot : own.data(), to_window ? own.data() : slot, own.size()});
  }
  copy_all(gpu, copies, current_stream(gpu));
  return true;
}

void bind_runs(nb::module_& module) {
  nb::class_<Runs>(module, "Runs")
      .def("__len__", &Runs::size)
      .def("__getitem__", &Runs::at)
      .def("tensors", &Runs::tensors)
      .def("copy", &Runs::copy);
}

}  // namespace tensorcall::python
