#include "python/native/serve/write_watch.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <string_view>
#include <vector>

#include <tensorcall/detail/value_access.h>
#include <tensorcall/error.h>

#include "python/native/convert/torch.h"

namespace tensorcall::python {
namespace {

// A hash of evenly spaced elements. A write that sweeps the tensor, as an optimizer's does, soon reaches one.
std::uint64_t sample(const void* data, std::size_t element_bytes, Dimensions shape, Dimensions strides,
                     std::int64_t stride_bytes, bool takes_all = false) noexcept {
  constexpr std::int64_t kSamples = 32;
  constexpr std::uint64_t kOddMultiplier = 0x9e3779b97f4a7c15;
  const std::int64_t count = std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
  std::uint64_t hash = 0;
  for (std::int64_t index = 0; index < count; index += takes_all ? 1 : count / kSamples + 1) {
    const auto* element = static_cast<const std::byte*>(data);
    std::int64_t rest = index;
    for (std::size_t axis = shape.size(); axis-- != 0; rest /= shape[axis])
      element += rest % shape[axis] * strides[axis] * stride_bytes;
    std::uint64_t bits = 0;
    std::memcpy(&bits, element, std::min(element_bytes, sizeof bits));
    hash = std::rotl(hash ^ bits, 32) * kOddMultiplier;
  }
  return hash;
}

std::uint64_t hash_of(const void* data, std::size_t size) noexcept {
  return std::hash<std::string_view>()({static_cast<const char*>(data), size});
}

// A view may repeat its elements any number of times, so the work is bounded by the memory that it spans.
std::uint64_t hash_of_all(const Py_buffer& view) {
  if (PyBuffer_IsContiguous(&view, 'A') != 0) return hash_of(view.buf, static_cast<std::size_t>(view.len));
  std::vector<std::int64_t> shape(view.shape, view.shape + view.ndim);
  const auto* lowest = static_cast<const std::byte*>(view.buf);
  std::int64_t span = view.itemsize;
  std::int64_t bytes = view.itemsize;
  for (std::size_t axis = 0; axis != shape.size(); ++axis) {
    if (view.strides[axis] == 0) shape[axis] = 1;
    const std::int64_t reach = (shape[axis] - 1) * view.strides[axis];
    lowest += std::min<std::int64_t>(reach, 0);
    span += std::abs(reach);
    bytes *= shape[axis];
  }
  if (span <= bytes) return hash_of(lowest, static_cast<std::size_t>(span));
  return sample(view.buf, static_cast<std::size_t>(view.itemsize), shape, {view.strides, shape.size()}, 1,
                true);
}

}  // namespace

std::optional<WriteWatch> WriteWatch::of(nb::handle object, Signs signs) {
  const std::optional<State> state = state_of(object, signs);
  return state ? std::optional(WriteWatch(object, signs, *state)) : std::nullopt;
}

void WriteWatch::require_unwritten() const {
  if (state_of(object_, signs_) == state_) return;
  throw SerializationError(
      "one of its tensors was written to before it had been copied. Guard it with a serial function, return "
      "a clone of it, or return tc.borrow(...) if a mix of old and new elements does no harm");
}

// The memory is looked up each time, since the object may have been resized.
std::optional<WriteWatch::State> WriteWatch::state_of(nb::handle object, Signs signs) {
  if (const Torch* torch = Torch::if_imported(); torch != nullptr && torch->is_tensor(object)) {
    State state{signs != Signs::sample ? torch->version_of(object) : std::nullopt};
    if (const std::optional<Value> tensor = torch->try_to_read(object)) {
      const detail::TensorBody& body = detail::ValueAccess::tensor(*tensor);
      const std::size_t size = element_size(body.dtype);
      state.address = body.data;
      if (body.buffer.device().is_cpu())
        state.sample = sample(body.data, size, body.shape, body.strides, static_cast<std::int64_t>(size));
    } else if (signs == Signs::all) {
      // Another tensor on the same storage may have a counter of its own.
      const std::span<const std::byte> storage = torch->storage_on_host(object);
      state.address = storage.data();
      state.sample = hash_of(storage.data(), storage.size());
    }
    return state;
  }
  if (PyObject_CheckBuffer(object.ptr()) == 0 || PyBytes_Check(object.ptr())) return std::nullopt;
  Py_buffer view;
  if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_STRIDES) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&view, &PyBuffer_Release);
  if (signs == Signs::all && view.readonly == 0) return State{std::nullopt, view.buf, hash_of_all(view)};
  // ctypes gives no strides.
  const auto rank = static_cast<std::size_t>(view.strides != nullptr ? view.ndim : 0);
  const auto size = static_cast<std::size_t>(std::min(view.itemsize, view.len));
  return State{std::nullopt, view.buf, sample(view.buf, size, {view.shape, rank}, {view.strides, rank}, 1)};
}

}  // namespace tensorcall::python
