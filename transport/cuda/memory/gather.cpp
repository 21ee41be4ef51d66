#include "transport/cuda/memory/gather.h"

#include <algorithm>
#include <vector>

#include "core/values/strided.h"

namespace tensorcall::transport::cuda {
namespace {

// Steps are in bytes.
struct Axis {
  std::int64_t extent = 1;
  std::int64_t from_step = 0;
  std::int64_t to_step = 0;
};

template <class Visit>
void for_each_index(std::span<const Axis> axes, std::byte* to, std::byte* from, const Visit& visit) {
  if (axes.empty()) return visit(to, from);
  const Axis& axis = axes.back();
  for (std::int64_t i = 0; i != axis.extent; ++i)
    for_each_index(axes.first(axes.size() - 1), to + i * axis.to_step, from + i * axis.from_step, visit);
}

// Fills an axis from its first slice, doubling what is there each time.
void repeat(const Axis& axis, std::byte* out, std::size_t bytes, Gpu& gpu, Stream stream) {
  const std::size_t pitch = axis.extent * axis.to_step;
  for (std::size_t filled = axis.to_step; filled < pitch; filled *= 2)
    gpu.copy_rows({out + filled, pitch}, {out, pitch}, std::min(filled, pitch - filled), bytes / pitch,
                  stream);
}

}  // namespace

// One copy covers a run and one axis, which must step forwards and past the run. It gets the longest of
// those.
void gather(const detail::TensorBody& view, std::byte* out, Gpu& gpu, Stream stream) {
  const core::Runs runs(view);
  const auto run = static_cast<std::int64_t>(runs.run_bytes());
  Axis rows;
  std::vector<Axis> looped;
  std::vector<Axis> repeated;
  std::int64_t to_step = run;
  for (const auto& [extent, step] : runs.axes()) {
    Axis axis{extent, step, std::exchange(to_step, to_step * extent)};
    if (step >= run && extent > rows.extent) std::swap(axis, rows);
    (axis.from_step == 0 ? repeated : looped).push_back(axis);
  }
  for_each_index(looped, out, view.data, [&](std::byte* to, std::byte* from) {
    gpu.copy_rows({to, static_cast<std::size_t>(rows.to_step)},
                  {from, static_cast<std::size_t>(rows.from_step)}, run, rows.extent, stream);
  });
  for (const Axis& axis : repeated) repeat(axis, out, view.nbytes, gpu, stream);
}

}  // namespace tensorcall::transport::cuda
