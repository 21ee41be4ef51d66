// A typed, strided view of a Buffer. A Tensor is a handle: copies share the elements, and its description
// never changes, so different handles may be used from different threads.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include <tensorcall/buffer.h>
#include <tensorcall/detail/export.h>
#include <tensorcall/detail/ref.h>
#include <tensorcall/detail/small_vector.h>
#include <tensorcall/dtype.h>

namespace tensorcall {

// A tensor's extents, or its strides: `{2, 3}`, or `{}` for a single element.
class Shape : public detail::SmallVector<std::int64_t, 6> {
 public:
  template <std::integral... Extents>
  Shape(Extents... extents) {
    (push_back(static_cast<std::int64_t>(extents)), ...);
  }
  Shape(std::span<const std::int64_t> extents) { append(extents); }
  Shape(const std::vector<std::int64_t>& extents) { append(extents); }
};

namespace detail {

enum class Layout : std::uint8_t {
  contiguous,  // row-major
  permuted,    // fills its memory exactly, in another order
  scattered,   // has gaps, repeats or negative strides
};

// Traits: what a tensor is in Python, beyond its elements. C++ passes these on with the tensor, and a clone
// has none.
inline constexpr std::uint8_t kTorch = 1;
inline constexpr std::uint8_t kNumpy = 2;
inline constexpr std::uint8_t kRequiresGrad = 4;
inline constexpr std::uint8_t kParameter = 8;
// The memory holds the conjugates of the elements. Only a Value has this: `as<Tensor>` resolves it.
inline constexpr std::uint8_t kConjugate = 16;
// A NumPy scalar, such as numpy.float32(1).
inline constexpr std::uint8_t kScalar = 32;
inline constexpr std::uint8_t kCupy = 64;
inline constexpr std::uint8_t kJax = 128;
inline constexpr std::uint8_t kAllTraits = 255;

// What a Tensor refers to. Never changed once it is made.
struct TENSORCALL_API TensorBody final : Counted {
  // Empty strides mean row-major. Throws UsageError.
  TensorBody(Buffer&& memory, DType type, std::span<const std::int64_t> extents,
             std::span<const std::int64_t> steps, std::uint8_t trait_bits = 0);

  // That of a default or moved-from Tensor.
  static const TensorBody& none() noexcept;

  Buffer buffer;
  std::byte* data;
  std::int64_t numel;
  std::size_t nbytes;
  DType dtype;
  Layout layout = Layout::contiguous;
  std::uint8_t traits;
  Shape shape;
  Shape strides;
};

// The bytes of a dense tensor. Throws UsageError for a negative extent or a size past 2^63.
TENSORCALL_API std::size_t byte_size(std::span<const std::int64_t> shape, DType dtype);

[[noreturn]] TENSORCALL_API void throw_wrong_dtype(DType expected, DType found);

}  // namespace detail

// Strides count elements and may be zero or negative. Where they are left out, the tensor is row-major.
// A description that is inconsistent, overflows or does not fit its memory throws UsageError.
class TENSORCALL_API Tensor {
 public:
  // Makes a float32 tensor of shape {0}, which is also what a move leaves behind.
  Tensor() = default;
  // `buffer` starts at the element with the lowest address.
  Tensor(Buffer buffer, DType dtype, const Shape& shape, const Shape& strides = {})
      : body_(detail::make_ref<const detail::TensorBody>(std::move(buffer), dtype, shape, strides)) {}

  // Returns a tensor in new host memory, which is not initialised.
  static Tensor empty(const Shape& shape, DType dtype);

  // Borrows host memory that the caller keeps alive. `data` points to the element at index zero.
  static Tensor view(const void* data, DType dtype, const Shape& shape, const Shape& strides = {});
  // The same for memory on any device.
  static Tensor view(Device device, const void* data, DType dtype, const Shape& shape,
                     const Shape& strides = {});
  // The same for host memory whose type gives the dtype.
  template <class T>
  static Tensor view(const T* data, const Shape& shape, const Shape& strides = {}) {
    return view(static_cast<const void*>(data), dtype_of<T>, shape, strides);
  }

  // Takes over a vector, which must have as many elements as the shape.
  template <class T>
  static Tensor from(std::vector<T> elements, const Shape& shape) {
    static_assert(!std::same_as<T, bool>, "std::vector<bool> packs its bits: use Tensor::empty");
    const auto owner = std::make_shared<std::vector<T>>(std::move(elements));
    return filling(Buffer::adopt(owner->data(), owner->size() * sizeof(T), owner), dtype_of<T>, shape);
  }

  DType dtype() const noexcept { return body().dtype; }
  const Shape& shape() const noexcept { return body().shape; }
  const Shape& strides() const noexcept { return body().strides; }
  std::int64_t numel() const noexcept { return body().numel; }
  // The bytes of the elements, not counting gaps between them.
  std::size_t nbytes() const noexcept { return body().nbytes; }
  Device device() const noexcept { return body().buffer.device(); }
  bool is_contiguous() const noexcept { return body().layout == detail::Layout::contiguous; }
  // The memory from the lowest element to the end of the highest.
  const Buffer& buffer() const noexcept { return body().buffer; }

  // Points to the element at index zero.
  void* data() const noexcept { return body().data; }
  // The same with a type. Throws TypeError unless T matches the tensor's dtype.
  template <class T>
  T* data() const {
    constexpr DType kWanted = dtype_of<std::remove_const_t<T>>;
    if (dtype() != kWanted) detail::throw_wrong_dtype(kWanted, dtype());
    return static_cast<T*>(data());
  }

  // A row-major copy that owns its memory. Throws UsageError unless the tensor is on the CPU.
  Tensor clone() const;

 private:
  friend class Value;
  friend TENSORCALL_API Tensor give(Tensor&& tensor) noexcept;
  friend TENSORCALL_API Tensor share(const Tensor& tensor);

  static Tensor filling(Buffer buffer, DType dtype, const Shape& shape);

  const detail::TensorBody& body() const noexcept { return body_ ? *body_ : detail::TensorBody::none(); }

  detail::Ref<const detail::TensorBody> body_;
};

// Hands a tensor over to the receiver of the next message that contains the result. The receiver gets the
// memory itself if it came from `ProcessGroupAgent::allocate`, has no other handle, and the peer can map it.
// Otherwise the tensor is copied as usual. Do not touch the elements once the result is sent.
TENSORCALL_API Tensor give(Tensor&& tensor) noexcept;

// Shares a tensor with the receiver of every message that contains the result. The receiver gets a read-only
// view, and sees later changes, if the memory came from `ProcessGroupAgent::allocate`, the elements have no
// gaps between them, and the peer can map it. Otherwise the tensor is copied, at any time until the message
// has left.
TENSORCALL_API Tensor share(const Tensor& tensor);

}  // namespace tensorcall
