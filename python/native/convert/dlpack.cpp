#include "python/native/convert/dlpack.h"

#include <array>

#include <fmt/core.h>

#include <tensorcall/detail/value_access.h>
#include <tensorcall/error.h>

#include "python/native/errors.h"

namespace tensorcall::python {
namespace {

using namespace dlpack;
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

const ElementType* type_of(DType dtype, Types types) noexcept {
  for (const auto& [each, type] :
       std::span(kTypes).first(types == Types::basic ? kBasicCount : kTypes.size())) {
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

bool is_row_major(Dimensions shape, Dimensions strides) noexcept {
  std::uint64_t expected = 1;
  for (std::size_t i = strides.size(); i-- != 0; expected *= shape[i]) {
    if (static_cast<std::uint64_t>(strides[i]) != expected) return false;
  }
  return true;
}

const Description& open(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0)
    return static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))->tensor;
  const auto* versioned = static_cast<Versioned*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (versioned == nullptr) throw nb::python_error();
  if (versioned->major != kMajor)
    throw SerializationError(fmt::format("a tensor speaks DLPack {}, and only 1 is known", versioned->major));
  return versioned->tensor;
}

// Managed memory is refused with the rest, since DLPack does not say on which GPU it is in use.
Device device_of(const Description& tensor) {
  const std::int32_t type = tensor.device_type;
  if (type == kCpu || type == kCudaPinnedHost || type == kRocmPinnedHost) return Device::cpu();
  if (type == kCuda) return Device::cuda(tensor.device_index);
  throw SerializationError(fmt::format(
      "a tensor is on DLPack's device type {}, and only those in host memory or in a CUDA GPU's own "
      "can be sent: copy it to one of them first",
      type));
}

Value read(const Description& tensor, nb::object owner, std::uint8_t traits, std::optional<DType> dtype) {
  const auto rank = static_cast<std::size_t>(tensor.rank);
  return borrow_tensor(std::move(owner), tensor.data + tensor.byte_offset,
                       dtype ? *dtype : dtype_for(tensor.type), std::span(tensor.shape, rank),
                       std::span(tensor.strides, tensor.strides != nullptr ? rank : 0), traits,
                       device_of(tensor));
}

// `Wrapper` is Managed or Versioned. Its consumer may delete it on any thread, with or without the GIL.
template <class Wrapper>
Wrapper* export_tensor(const Value& tensor, Types types) {
  struct Export final : detail::Recycled {
    Wrapper wrapper{};
    Value tensor;
  };
  const detail::TensorBody& body = detail::ValueAccess::tensor(tensor);
  const ElementType* known = type_of(body.dtype, types);
  const ElementType integer{0, static_cast<std::uint8_t>(8 * element_size(body.dtype))};
  auto* exported = new Export{.tensor = tensor};
  Wrapper& wrapper = exported->wrapper;
  wrapper.tensor = {.data = body.data,
                    .device_type = body.buffer.device().is_cpu() ? kCpu : kCuda,
                    .device_index = body.buffer.device().index,
                    .rank = static_cast<std::int32_t>(body.shape.size()),
                    .type = known != nullptr ? *known : integer,
                    .shape = body.shape.data(),
                    .strides = body.strides.data()};
  wrapper.context = exported;
  wrapper.deleter = [](Wrapper* self) { delete static_cast<Export*>(self->context); };
  return &wrapper;
}

}  // namespace

Value borrow_tensor(nb::object owner, const void* data, DType dtype, Dimensions shape, Dimensions strides,
                    std::uint8_t traits, Device device) {
  const bool row_major = is_row_major(shape, strides);
  const Buffer range = row_major && data != nullptr
                           ? Buffer::view(data, detail::byte_size(shape, dtype))
                           : Tensor::view(device, data, dtype, shape, strides).buffer();
  auto body = detail::make_ref<detail::TensorBody>(
      Buffer(range.data(), range.size(), owned_by(std::move(owner)), device), dtype, shape,
      row_major ? Dimensions() : strides, traits);
  // Only its strides tell that an image with one channel, or a 1x1 kernel, is channels-last. So they travel.
  if (!row_major && body->layout == detail::Layout::contiguous && shape.size() >= 4)
    body->layout = detail::Layout::permuted;
  return detail::ValueAccess::make(Value::Kind::tensor, std::move(body));
}

Value from_dlpack(nb::handle capsule, nb::object owner, std::uint8_t traits, std::optional<DType> dtype) {
  return read(open(capsule), std::move(owner), traits, dtype);
}

bool is_basic(DType dtype) noexcept { return type_of(dtype, Types::basic) != nullptr; }

bool is_in_dlpack(DType dtype) noexcept { return type_of(dtype, Types::all) != nullptr; }

nb::object to_dlpack(const Value& tensor, Types types) {
  // A consumer renames the capsule, and calls the deleter itself.
  return checked(PyCapsule_New(export_tensor<Managed>(tensor, types), "dltensor", [](PyObject* self) {
    if (PyCapsule_IsValid(self, "dltensor") == 0) return;
    auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(self, "dltensor"));
    managed->deleter(managed);
  }));
}

std::optional<Exchange> Exchange::of(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return std::nullopt;
  const auto* table =
      static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (table->major != kMajor || table->describe == nullptr) return std::nullopt;
  return Exchange(table);
}

Value Exchange::read(nb::handle object, nb::object owner, std::uint8_t traits, DType dtype) const {
  Description description{};
  if (table_->describe(object.ptr(), &description) != 0) throw nb::python_error();
  return python::read(description, std::move(owner), traits, dtype);
}

nb::object Exchange::make(const Value& tensor) const {
  auto* versioned = export_tensor<Versioned>(tensor, Types::basic);
  versioned->major = kMajor;
  const detail::Storage* storage = detail::ValueAccess::tensor(tensor).buffer.storage();
  if (storage != nullptr && storage->is_read_only()) versioned->flags = kReadOnly;
  void* object = nullptr;
  if (table_->import_owning(versioned, &object) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(object));
}

}  // namespace tensorcall::python
