#include "python/native/convert/torch.h"

#include <algorithm>
#include <string>

#include <tensorcall/detail/value_access.h>
#include <tensorcall/error.h>

#include "python/native/convert/dlpack.h"
#include "python/native/errors.h"
#include "python/native/memory/sharing.h"
#include "python/native/serve/exposure.h"
#include "python/native/serve/served_call.h"
#include "serde/torch/names.h"

namespace tensorcall::python {
namespace {

// Guarded by the GIL, and never destroyed.
const Torch* instance = nullptr;
bool is_missing = false;

nb::object get(nb::handle object, nb::handle property) {
  return checked(Py_TYPE(property.ptr())->tp_descr_get(property.ptr(), object.ptr(), object.type().ptr()));
}

nb::object call_method(nb::handle object, nb::handle method) {
  PyObject* self = object.ptr();
  return checked(PyObject_Vectorcall(method.ptr(), &self, 1, nullptr));
}

nb::object cuda_adapter() { return nb::module_::import_("tensorcall._torch_cuda"); }

bool is_true(const nb::object& flag) noexcept { return flag.ptr() == Py_True; }

bool is_complex(DType dtype) noexcept {
  return (dtype >= DType::complex32 && dtype <= DType::complex128) || dtype == DType::bcomplex32;
}

}  // namespace

Torch::Plainly::Plainly() {
  const Torch* torch = if_imported();
  if (torch == nullptr) return;
  guard_ = torch->adapter_.attr("plainly")();
  guard_.attr("__enter__")();
}

Torch::Plainly::~Plainly() {
  if (guard_) Py_XDECREF(PyObject_CallMethod(guard_.ptr(), "__exit__", "sss", nullptr, nullptr, nullptr));
}

const Torch* Torch::if_imported() {
  if (instance != nullptr) return instance;
  const PyObject* module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  return module != nullptr && module != Py_None ? if_installed() : nullptr;
}

// Importing releases the GIL, so two threads may each make one. The spare is harmless.
const Torch* Torch::if_installed() {
  if (instance != nullptr || is_missing) return instance;
  const nb::object adapter = nb::module_::import_("tensorcall._values").attr("torch_adapter")();
  is_missing = adapter.is_none();
  if (!is_missing) instance = new Torch(adapter);
  return instance;
}

Torch::Torch(nb::handle adapter)
    : adapter_(nb::borrow(adapter)),
      tensor_(adapter.attr("torch").attr("Tensor")),
      parameter_(adapter.attr("Parameter")),
      strided_(adapter.attr("torch").attr("strided")),
      to_dlpack_(adapter.attr("torch").attr("_C").attr("_to_dlpack")),
      from_dlpack_(adapter.attr("torch").attr("_C").attr("_from_dlpack")),
      storage_use_count_(adapter.attr("torch").attr("_C").attr("_storage_Use_Count")),
      metadata_(adapter.attr("torch").attr("_C").attr("_get_tensor_metadata")),
      exchange_(Exchange::of(tensor_)),
      dtype_(tensor_.attr("dtype")),
      layout_(tensor_.attr("layout")),
      requires_grad_(tensor_.attr("requires_grad")),
      untyped_storage_(tensor_.attr("untyped_storage")),
      is_neg_(tensor_.attr("is_neg")),
      use_count_(tensor_.attr("_use_count")),
      cdata_(adapter.attr("torch").attr("UntypedStorage").attr("_cdata")),
      data_ptr_(adapter.attr("torch").attr("UntypedStorage").attr("data_ptr")),
      resizable_(adapter.attr("torch").attr("UntypedStorage").attr("resizable")) {
  for (std::size_t i = 0; i != dtypes_.size(); ++i) {
    dtypes_[i] =
        nb::getattr(adapter.attr("torch"), std::string(to_string(static_cast<DType>(i))).c_str(), nb::none());
  }
  const nb::object probe = adapter.attr("torch").attr("empty")(1, nb::arg("device") = "cpu");
  const nb::object as_if_read = call_method(probe, untyped_storage_);
  sole_counts_ = counts_of(probe, call_method(probe, untyped_storage_));
}

std::optional<Value> Torch::read(nb::handle object, Copies* copies) const {
  if (object.type().is(tensor_)) return read_as(object, detail::kTorch, copies);
  return object.type().is(parameter_) ? read_as(object, detail::kTorch | detail::kParameter, copies)
                                      : std::nullopt;
}

std::optional<Value> Torch::read_in_place(nb::handle object) const {
  if (!object.type().is(tensor_) && !object.type().is(parameter_)) return std::nullopt;
  const std::optional<DType> dtype = dtype_of(object);
  if (!dtype) return std::nullopt;
  const auto [is_conjugate, is_negative] = lazy_bits_of(object, *dtype, true);
  return is_conjugate || is_negative ? std::nullopt : std::optional(borrow(object, *dtype, detail::kTorch));
}

std::optional<DType> Torch::dtype_of(nb::handle tensor) const {
  const nb::object type = get(tensor, dtype_);
  const auto* found = std::ranges::find_if(dtypes_, [&](nb::handle each) { return each.is(type); });
  const auto dtype = static_cast<DType>(found - dtypes_.begin());
  return found == dtypes_.end() || serde::is_quantized(dtype) ? std::nullopt : std::optional(dtype);
}

bool Torch::has_own_dispatch(nb::handle tensor) const {
  return !tensor.type().attr("__torch_dispatch__").is(tensor_.attr("__torch_dispatch__"));
}

// Methods such as `values` let go of the GIL. PyTorch's interpreter of graphs runs the same operators with
// it.
nb::object Torch::parts_of_sparse(nb::handle tensor) const {
  if (has_own_dispatch(tensor)) return {};
  const nb::object source = adapter_.attr("SPARSE_PARTS").attr("get")(get(tensor, layout_));
  if (source.is_none()) return {};
  const nb::object native = adapter_.attr("torch").attr("_C");
  return native.attr("_jit_interpret_graph")(native.attr("parse_ir")(source), nb::make_tuple(tensor));
}

std::span<const std::byte> Torch::storage_on_host(nb::handle tensor) const {
  if (has_own_dispatch(tensor) || !get(tensor, layout_).is(strided_) || !is_true(tensor.attr("is_cpu")))
    return {};
  try {
    const nb::object storage = call_method(tensor, untyped_storage_);
    const void* data = PyLong_AsVoidPtr(call_method(storage, data_ptr_).ptr());
    return {static_cast<const std::byte*>(data), data != nullptr ? nb::len(storage) : 0};
  } catch (const nb::python_error&) {
    return {};  // The tensors of torch.func have none.
  }
}

std::optional<Value> Torch::try_to_read(nb::handle tensor) const {
  if (has_own_dispatch(tensor)) return std::nullopt;
  try {
    return read_as(tensor, detail::kTorch | (tensor.type().is(parameter_) ? detail::kParameter : 0), nullptr);
  } catch (const std::exception&) {
    return std::nullopt;  // A pickle may leave it out.
  }
}

std::optional<Value> Torch::read_as(nb::handle tensor, std::uint8_t traits, Copies* copies) const {
  const std::optional<DType> known = dtype_of(tensor);
  if (!known || (copies == nullptr && !is_exported(*known))) return std::nullopt;
  const DType dtype = *known;

  if (is_true(get(tensor, requires_grad_))) traits |= detail::kRequiresGrad;
  nb::object plain = nb::borrow(tensor);
  const auto [is_conjugate, is_negative] = lazy_bits_of(tensor, dtype, copies != nullptr);
  if (is_conjugate) traits |= detail::kConjugate;
  if (is_negative) {
    if (copies == nullptr) return std::nullopt;
    plain = adapter_.attr("without_neg_bit")(tensor);
  }
  Value value;
  try {
    value = borrow(plain, dtype, traits);
  } catch (const nb::python_error&) {
    // Asking for the layout first would cost every dense tensor more than this costs the others.
    if (get(tensor, layout_).is(strided_) && !is_true(tensor.attr("is_meta")) &&
        !is_true(tensor.attr("is_nested")))
      throw;
    return std::nullopt;
  }
  const detail::TensorBody& body = detail::ValueAccess::tensor(value);
  if (body.buffer.device().is_cpu()) return value;
  const bool is_ready = body.layout != detail::Layout::scattered && (traits & detail::kConjugate) == 0;
  if (copies == nullptr) return is_ready ? std::optional(std::move(value)) : std::nullopt;
  if (is_ready && !copies->to_host) return value;
  if (!copies->made) copies->made = nb::dict();
  return borrow(cuda_adapter().attr("prepare")(plain, copies->to_host, copies->made), dtype,
                traits & ~detail::kConjugate);
}

// `is_conj` and `is_neg` are quicker, but let go of the GIL.
Torch::LazyBits Torch::lazy_bits_of(nb::handle tensor, DType dtype, bool may_unlock) const {
  if (may_unlock)
    return {is_complex(dtype) && is_true(tensor.attr("is_conj")()), is_true(call_method(tensor, is_neg_))};
  const auto bits = nb::borrow<nb::dict>(call_method(tensor, metadata_));
  return bits.empty() ? LazyBits{} : LazyBits{bits.contains("conj"), bits.contains("neg")};
}

bool Torch::is_exported(DType dtype) const noexcept {
  return is_basic(dtype) || (exchange_ && is_in_dlpack(dtype) && !is_complex(dtype));
}

// Memory that cannot be resized is some other owner's, as that of `from_numpy` is.
bool Torch::has_memory_to_itself(nb::handle tensor, const detail::TensorBody& body) const {
  const nb::object storage = call_method(tensor, untyped_storage_);
  if (counts_of(tensor, storage) != sole_counts_) return false;
  if (is_true(call_method(storage, resizable_)))
    return !body.buffer.device().is_cpu() || !is_true(storage.attr("is_shared")());
  return nb::getattr(storage, own_address_, nb::none()).equal(call_method(storage, data_ptr_));
}

std::optional<std::int64_t> Torch::version_of(nb::handle tensor) const {
  const nb::object version = nb::getattr(tensor, "_version", nb::none());
  return version.is_none() ? std::nullopt : std::optional(nb::cast<std::int64_t>(version));
}

Torch::Counts Torch::counts_of(nb::handle tensor, nb::handle storage) const {
  return {nb::cast<Py_ssize_t>(call_method(tensor, use_count_)), Py_REFCNT(storage.ptr()),
          nb::cast<Py_ssize_t>(storage_use_count_(get(storage, cdata_)))};
}

Value Torch::borrow(nb::handle tensor, DType dtype, std::uint8_t traits) const {
  const nb::object plain = is_exported(dtype) ? nb::borrow(tensor) : adapter_.attr("as_integers")(tensor);
  // The storage and not the tensor, which lets go of its memory when `.data` is assigned.
  const nb::object storage = call_method(plain, untyped_storage_);
  Value value = exchange_ ? exchange_->read(plain, storage, traits, dtype)
                          : from_dlpack(to_dlpack_(plain), storage, traits, dtype);
  if (detail::ValueAccess::tensor(value).buffer.size() > nb::len(storage))
    throw SerializationError(
        "a tensor's storage has been freed or shrunk, as FSDP does to gathered parameters");
  return value;
}

nb::object Torch::make(const Value& tensor) const {
  const detail::TensorBody& body = detail::ValueAccess::tensor(tensor);
  if (!body.buffer.device().is_cpu()) cuda_adapter().attr("receive_on")(body.buffer.device().index);
  const detail::Storage* storage = body.buffer.storage();
  const bool is_only_handle = storage == nullptr || (detail::ValueAccess::unique(tensor) &&
                                                     storage->unique() && storage->can_be_given());
  nb::object made = exchange_ ? exchange_->make(tensor) : from_dlpack_(to_dlpack(tensor));
  mark_storage(made, tensor, is_only_handle);
  if (!is_basic(body.dtype)) made = adapter_.attr("from_integers")(made, to_message(to_string(body.dtype)));
  if ((body.traits & detail::kConjugate) != 0) made = made.attr("conj")();
  return with_traits(std::move(made), body.traits);
}

nb::object Torch::with_traits(nb::object made, std::uint8_t traits) const {
  const bool requires_grad = (traits & detail::kRequiresGrad) != 0;
  if ((traits & detail::kParameter) != 0) return parameter_(made, requires_grad);
  if (requires_grad) made.attr("requires_grad") = true;
  return made;
}

// PyTorch keeps a storage's Python object, and so its attributes, for as long as the storage.
void Torch::mark_storage(nb::handle made, const Value& tensor, bool is_only_handle) const {
  const detail::TensorBody& body = detail::ValueAccess::tensor(tensor);
  if (body.numel == 0) return;
  if (!is_only_handle || body.buffer.storage()->is_read_only()) return mark_if_shared(made, body.buffer);
  // A handler may well return what it was sent.
  if (body.nbytes < kWorthAsking || ServedCall::on_this_thread() == nullptr) return;
  const nb::object storage = call_method(made, untyped_storage_);
  nb::setattr(storage, own_address_, call_method(storage, data_ptr_));
}

}  // namespace tensorcall::python
