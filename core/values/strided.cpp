#include "core/values/strided.h"

#include <cstring>

#include <tensorcall/error.h>

#include "core/os/interruption.h"

namespace tensorcall::core {
namespace {

// With a constant size, the copy is one load and one store instead of a call.
template <class Size>
void copy_runs(const Runs& runs, std::byte* out, Size size) {
  constexpr std::size_t kCheckEvery = std::size_t{256} << 10;
  runs.for_each([out, size, since_check = std::size_t{0}](const std::byte* run) mutable {
    std::memcpy(out, run, size);
    out += size;
    if ((since_check += size) < kCheckEvery) return;
    since_check = 0;
    if (Interruption::requested()) throw Error("a copy was interrupted");
  });
}

template <std::size_t N>
using Constant = std::integral_constant<std::size_t, N>;

}  // namespace

Runs::Runs(const detail::TensorBody& tensor) : first_(tensor.data) {
  const auto element = static_cast<std::int64_t>(element_size(tensor.dtype));
  std::int64_t run = element;
  for (std::size_t i = tensor.shape.size(); i-- != 0;) {
    const std::int64_t extent = tensor.shape[i];
    if (extent == 1) continue;
    const std::int64_t step = tensor.strides[i] * element;
    if (axes_.empty() && step == run) {
      run *= extent;
    } else if (!axes_.empty() && step == axes_.back().step * axes_.back().extent) {
      axes_.back().extent *= extent;
    } else {
      axes_.push_back({extent, step});
    }
  }
  if (axes_.empty()) axes_.push_back({1, 0});
  run_bytes_ = static_cast<std::size_t>(run);
}

void Runs::gather(std::byte* out) const {
  switch (run_bytes_) {
    case 1:
      return copy_runs(*this, out, Constant<1>());
    case 2:
      return copy_runs(*this, out, Constant<2>());
    case 4:
      return copy_runs(*this, out, Constant<4>());
    case 8:
      return copy_runs(*this, out, Constant<8>());
    case 16:
      return copy_runs(*this, out, Constant<16>());
    default:
      return copy_runs(*this, out, run_bytes_);
  }
}

}  // namespace tensorcall::core
