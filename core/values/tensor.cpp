#include <algorithm>
#include <functional>
#include <string_view>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <tensorcall/error.h>
#include <tensorcall/tensor.h>

#include "core/values/strided.h"

namespace tensorcall {
namespace {

using Dims = std::span<const std::int64_t>;

[[noreturn, gnu::cold, gnu::noinline]] void refuse(Dims shape, std::string_view reason) {
  throw UsageError(fmt::format("a tensor of shape [{}] {}", fmt::join(shape, ", "), reason));
}

[[noreturn, gnu::cold, gnu::noinline]] void refuse_memory(Dims shape, std::size_t needed, std::size_t given) {
  refuse(shape, fmt::format("takes {} bytes, but its memory has {}", needed, given));
}

// Counts the elements, and reports each row-major stride. An extent of 0 counts as 1 in the overflow check,
// because it does so in the strides.
template <class OnStride>
std::int64_t count_elements(Dims shape, DType dtype, OnStride on_stride) {
  if (static_cast<std::size_t>(dtype) >= detail::kDTypeCount) refuse(shape, "has an unknown dtype");
  std::int64_t stride = 1;
  bool empty = false;
  for (std::size_t i = shape.size(); i-- != 0;) {
    on_stride(i, stride);
    if (shape[i] < 0) refuse(shape, "has a negative extent");
    if (shape[i] == 0) {
      empty = true;
    } else if (__builtin_mul_overflow(stride, shape[i], &stride)) {
      refuse(shape, "is too large");
    }
  }
  std::int64_t bytes = 0;
  if (__builtin_mul_overflow(stride, element_size(dtype), &bytes)) refuse(shape, "is too large");
  return empty ? 0 : stride;
}

// The memory that a strided tensor touches, in bytes.
struct Reach {
  std::size_t before = 0;  // below the element at index zero
  std::size_t total = 0;
};

[[gnu::noinline]] Reach reach_of(Dims shape, Dims strides, DType dtype) {
  if (strides.size() != shape.size()) refuse(shape, fmt::format("cannot have {} strides", strides.size()));
  if (detail::byte_size(shape, dtype) == 0) return {};
  std::int64_t lowest = 0;
  std::int64_t highest = 1;
  std::int64_t total = 0;
  bool overflow = false;
  for (std::size_t i = 0; i != shape.size(); ++i) {
    std::int64_t last = 0;
    overflow |= __builtin_mul_overflow(shape[i] - 1, strides[i], &last);
    std::int64_t& end = last < 0 ? lowest : highest;
    overflow |= __builtin_add_overflow(end, last, &end);
  }
  overflow |= __builtin_sub_overflow(highest, lowest, &total);
  overflow |= __builtin_mul_overflow(total, element_size(dtype), &total);
  if (overflow) refuse(shape, "has strides that are too large");
  return {static_cast<std::size_t>(-lowest) * element_size(dtype), static_cast<std::size_t>(total)};
}

// For a tensor that has elements. An axis of extent 1 is never stepped along, so its stride does not matter.
detail::Layout layout_of(Dims shape, Dims strides) {
  detail::SmallVector<std::size_t, 6> axes;
  for (std::size_t i = shape.size(); i-- != 0;) {
    if (shape[i] != 1) axes.push_back(i);
  }
  const auto is_dense = [&] {
    std::int64_t next = 1;
    return std::all_of(axes.begin(), axes.end(),
                       [&](std::size_t i) { return strides[i] == std::exchange(next, next * shape[i]); });
  };
  if (is_dense()) return detail::Layout::contiguous;
  std::sort(axes.begin(), axes.end(), [&](std::size_t a, std::size_t b) { return strides[a] < strides[b]; });
  return is_dense() ? detail::Layout::permuted : detail::Layout::scattered;
}

// Returns the bytes that the tensor spans.
std::size_t apply_strides(detail::TensorBody& body, Dims strides) {
  const Reach reach = reach_of(body.shape, strides, body.dtype);
  if (body.numel == 0 || reach.total > body.buffer.size()) return reach.total;
  body.data += reach.before;
  body.layout = layout_of(body.shape, strides);
  for (std::size_t i = 0; i != strides.size(); ++i) {
    // PyTorch refuses a negative stride even where it has no effect.
    if (body.shape[i] != 1 || strides[i] >= 0) body.strides[i] = strides[i];
  }
  return reach.total;
}

// Kept out of line, so that the usual case, a row-major tensor that fills its memory, stays short.
[[gnu::noinline]] void fit_to_memory(detail::TensorBody& body, Dims strides) {
  const bool row_major = strides.empty() || std::equal(strides.begin(), strides.end(), body.strides.begin(),
                                                       body.strides.end(), std::equal_to());
  const std::size_t needed = row_major ? body.nbytes : apply_strides(body, strides);
  if (needed > body.buffer.size()) refuse_memory(body.shape, needed, body.buffer.size());
  if (needed < body.buffer.size()) body.buffer = body.buffer.slice(0, needed);
}

class SharedStorage final : public detail::Storage {
 public:
  explicit SharedStorage(Storage& original) : original_(detail::Ref<Storage>::to(original)) {}

  bool can_be_given() const noexcept override { return false; }
  Storage* shared() const noexcept override { return original_.get(); }
  bool is_read_only() const noexcept override { return original_->is_read_only(); }
  Buffer privately(const Buffer& part) override {
    return original_->privately({part.data(), part.size(), original_, part.device()});
  }

 private:
  const detail::Ref<Storage> original_;
};

// For an adopted owner that nothing else refers to.
class OwnStorage final : public detail::Storage {
 public:
  explicit OwnStorage(Buffer adopted) noexcept : adopted_(std::move(adopted)) {}

 private:
  const Buffer adopted_;
};

}  // namespace

namespace detail {

[[gnu::hot]] TensorBody::TensorBody(Buffer&& memory, DType type, Dims extents, Dims steps,
                                    std::uint8_t trait_bits)
    : buffer(std::move(memory)), data(buffer.data()), dtype(type), traits(trait_bits) {
  shape.resize(extents.size());
  strides.resize(extents.size());
  numel = count_elements(extents, dtype, [&](std::size_t i, std::int64_t stride) {
    shape[i] = extents[i];
    strides[i] = stride;
  });
  nbytes = static_cast<std::size_t>(numel) * element_size(dtype);
  if (!steps.empty() || nbytes != buffer.size()) fit_to_memory(*this, steps);
}

const TensorBody& TensorBody::none() noexcept {
  static const TensorBody kNone(Buffer(), DType::float32, Shape{0}, {});
  return kNone;
}

std::size_t byte_size(Dims shape, DType dtype) {
  const std::int64_t numel = count_elements(shape, dtype, [](std::size_t, std::int64_t) {});
  return static_cast<std::size_t>(numel) * element_size(dtype);
}

void throw_wrong_dtype(DType expected, DType found) {
  throw TypeError(
      fmt::format("expected a tensor of {}, found one of {}", to_string(expected), to_string(found)));
}

}  // namespace detail

Tensor Tensor::empty(const Shape& shape, DType dtype) {
  return {Buffer::allocate(detail::byte_size(shape, dtype)), dtype, shape};
}

// Flattened, because a small call runs this on both sides.
[[gnu::flatten, gnu::hot]] Tensor Tensor::view(const void* data, DType dtype, const Shape& shape,
                                               const Shape& strides) {
  return view(Device::cpu(), data, dtype, shape, strides);
}

Tensor Tensor::view(Device device, const void* data, DType dtype, const Shape& shape, const Shape& strides) {
  const Reach reach =
      strides.empty() ? Reach{0, detail::byte_size(shape, dtype)} : reach_of(shape, strides, dtype);
  if (data == nullptr && reach.total != 0) refuse(shape, "cannot view a null pointer");
  return {Buffer::view(static_cast<const std::byte*>(data) - reach.before, reach.total, device), dtype, shape,
          strides};
}

Tensor Tensor::filling(Buffer buffer, DType dtype, const Shape& shape) {
  const std::size_t needed = detail::byte_size(shape, dtype);
  if (needed != buffer.size()) refuse_memory(shape, needed, buffer.size());
  return {Buffer(buffer.data(), needed, detail::make_ref<OwnStorage>(buffer)), dtype, shape};
}

Tensor Tensor::clone() const {
  if (!device().is_cpu()) refuse(shape(), "cannot be cloned: it is not in host memory");
  Tensor copy = empty(shape(), dtype());
  if (numel() != 0) core::Runs(body()).gather(copy.buffer().data());
  return copy;
}

Tensor give(Tensor&& tensor) noexcept {
  detail::Storage* storage = tensor.buffer().storage();
  if (storage != nullptr && tensor.body_->unique() && storage->unique() && storage->can_be_given()) {
    storage->offer();
  }
  return std::move(tensor);
}

Tensor share(const Tensor& tensor) {
  const detail::TensorBody& body = tensor.body();
  const Buffer& memory = body.buffer;
  if (memory.storage() == nullptr || memory.is_shared() || body.layout == detail::Layout::scattered)
    return tensor;
  // What is given must not be seen by anyone else.
  memory.storage()->take_offer();
  auto shared = detail::make_ref<detail::TensorBody>(
      Buffer(memory.data(), memory.size(), detail::make_ref<SharedStorage>(*memory.storage()),
             memory.device()),
      body.dtype, body.shape, body.strides, body.traits);
  shared->layout = body.layout;
  Tensor result;
  result.body_ = std::move(shared);
  return result;
}

}  // namespace tensorcall
