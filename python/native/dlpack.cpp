#include "python/native/dlpack.h"

#include <algorithm>
#include <array>

#include <fmt/core.h>

#include <tensorcall/detail/value_access.h>
#include <tensorcall/error.h>

#include "python/native/errors.h"

namespace tensorcall::python {
namespace {

// DLPack's ABI, version 1. Distributions still ship a header without the versioned capsule.

struct ElementType {
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes = 1;

  bool operator==(const ElementType&) const = default;
};

struct Description {
  std::byte* data;
  std::int32_t device_type;
  std::int32_t device_index;
  std::int32_t rank;
  ElementType type;
  const std::int64_t* shape;
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct Managed {
  Description tensor;
  void* context;
  void (*deleter)(Managed*);
};

struct Versioned {
  std::uint32_t major;
  std::uint32_t minor;
  void* context;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  Description tensor;
};

constexpr std::int32_t kCpu = 1;
constexpr std::int32_t kCudaPinnedHost = 3;
constexpr std::int32_t kRocmPinnedHost = 11;

using Known = std::pair<DType, ElementType>;

constexpr std::size_t kBasicCount = 12;
constexpr std::array<Known, 22> kTypes = {{
    {DType::float32, {2, 32}},
    {DType::int64, {0, 64}},
    {DType::bfloat16, {4, 16}},
    {DType::float16, {2, 16}},
    {DType::float64, {2, 64}},
    {DType::uint8, {1, 8}},
    {DType::int8, {0, 8}},
    {DType::int16, {0, 16}},
    {DType::int32, {0, 32}},
    {DType::boolean, {6, 8}},
    {DType::complex64, {5, 64}},
    {DType::complex128, {5, 128}},
    // Not basic:
    {DType::uint16, {1, 16}},
    {DType::uint32, {1, 32}},
    {DType::uint64, {1, 64}},
    {DType::complex32, {5, 32}},
    {DType::float8_e4m3fn, {10, 8}},
    {DType::float8_e4m3fnuz, {11, 8}},
    {DType::float8_e5m2, {12, 8}},
    {DType::float8_e5m2fnuz, {13, 8}},
    {DType::float8_e8m0fnu, {14, 8}},
    {DType::float4_e2m1fn_x2, {17, 4, 2}},
}};

const ElementType* basic_type(DType dtype) noexcept {
  for (const auto& [each, type] : std::span(kTypes).first(kBasicCount)) {
    if (each == dtype) return &type;
  }
  return nullptr;
}

DType dtype_for(ElementType type) {
  for (const auto& [dtype, each] : kTypes) {
    if (each == type) return dtype;
  }
  throw SerializationError(
      fmt::format("a tensor has a DLPack type without a dtype here: code {}, {} bits, {} lanes", type.code,
                  type.bits, type.lanes));
}

const Description& open(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0)
    return static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))->tensor;
  const auto* versioned = static_cast<Versioned*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (versioned == nullptr) throw nb::python_error();
  if (versioned->major != 1)
    throw SerializationError(fmt::format("a tensor speaks DLPack {}, and only 1 is known", versioned->major));
  return versioned->tensor;
}

// The consumer may delete it on any thread, with or without the GIL.
struct Export final : detail::Recycled {
  Managed managed;
  Value tensor;
};

}  // namespace

Value borrow_tensor(nb::object owner, const void* data, DType dtype, const Shape& shape, const Shape& strides,
                    std::uint8_t traits) {
  Value tensor = Tensor::view(data, dtype, shape, strides);
  // Nothing else has seen the body yet.
  auto& body = const_cast<detail::TensorBody&>(detail::ValueAccess::tensor(tensor));
  body.buffer = Buffer(body.buffer.data(), body.buffer.size(), owned_by(std::move(owner)));
  body.traits = traits;
  return tensor;
}

Value from_dlpack(nb::handle capsule, nb::object owner, std::uint8_t traits, std::optional<DType> dtype) {
  const Description& tensor = open(capsule);
  if (tensor.device_type != kCpu && tensor.device_type != kCudaPinnedHost &&
      tensor.device_type != kRocmPinnedHost)
    throw SerializationError("only CPU tensors can be sent: copy the tensor to host memory first");
  const auto rank = static_cast<std::size_t>(tensor.rank);
  return borrow_tensor(std::move(owner), tensor.data + tensor.byte_offset,
                       dtype ? *dtype : dtype_for(tensor.type), std::span(tensor.shape, rank),
                       std::span(tensor.strides, tensor.strides != nullptr ? rank : 0), traits);
}

bool is_basic(DType dtype) noexcept { return basic_type(dtype) != nullptr; }

nb::object to_dlpack(const Value& tensor) {
  const detail::TensorBody& body = detail::ValueAccess::tensor(tensor);
  const ElementType* basic = basic_type(body.dtype);
  const ElementType type =
      basic != nullptr ? *basic : ElementType{0, static_cast<std::uint8_t>(8 * element_size(body.dtype))};
  auto exported = std::make_unique<Export>();
  exported->tensor = tensor;
  exported->managed = {{body.data, kCpu, 0, static_cast<std::int32_t>(body.shape.size()), type,
                        body.shape.data(), body.strides.data(), 0},
                       exported.get(),
                       [](Managed* self) { delete static_cast<Export*>(self->context); }};
  // A consumer renames the capsule, and calls the deleter itself.
  nb::object capsule = checked(PyCapsule_New(&exported->managed, "dltensor", [](PyObject* self) {
    if (PyCapsule_IsValid(self, "dltensor") == 0) return;
    auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(self, "dltensor"));
    managed->deleter(managed);
  }));
  std::ignore = exported.release();
  return capsule;
}

}  // namespace tensorcall::python
