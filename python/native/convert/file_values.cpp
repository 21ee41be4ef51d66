#include "python/native/convert/file_values.h"

#include <nanobind/stl/string_view.h>

#include <map>
#include <unordered_map>

#include <tensorcall/detail/value_access.h>

#include "core/values/tags.h"
#include "python/native/convert/torch.h"
#include "python/native/errors.h"
#include "python/native/references.h"
#include "serde/bytes/byte_io.h"
#include "serde/file/annotation.h"
#include "serde/pickle/opcodes.h"

namespace tensorcall::python {
namespace {

using detail::ValueAccess;

bool is_torch_tensor(nb::handle object) {
  const Torch* torch = Torch::if_imported();
  return torch != nullptr && torch->is_tensor(object);
}

nb::object torch_files() { return nb::module_::import_("tensorcall._torch_files"); }

// Any call into Python lets other threads change the objects, so a container is read from a copy.
class FileValueReader {
 public:
  Value read(nb::handle object, std::uint32_t depth = 0) {
    if (is_small(object)) return to_value(object, Use::save);
    const auto [entry, is_new] = seen_.try_emplace(object.ptr(), Seen{nb::borrow(object)});
    Value& value = entry->second.value;
    if (is_new) {
      value = read_new(object, depth + 1);
    } else if (value.is_none()) {
      throw SerializationError("it contains itself, which a file cannot hold");
    } else if (value.kind() >= Value::Kind::list) {
      ValueAccess::container(value).aliased = true;
    }
    return value;
  }

 private:
  struct Seen {
    nb::object object;
    // None while it is being read.
    Value value;
  };

  // Reading it again costs less than remembering it.
  static bool is_small(nb::handle object) noexcept {
    PyObject* raw = object.ptr();
    int overflow = 0;
    if (PyLong_CheckExact(raw)) PyLong_AsLongLongAndOverflow(raw, &overflow);
    if (PyLong_CheckExact(raw)) return overflow == 0;
    if (PyUnicode_CheckExact(raw)) return std::cmp_less(PyUnicode_GET_LENGTH(raw), serde::kLongText);
    return raw == Py_None || PyBool_Check(raw) || PyFloat_CheckExact(raw) || PyComplex_CheckExact(raw);
  }

  Value read_new(nb::handle object, std::uint32_t depth) {
    if (depth > serde::kMaxDepth) serde::refuse("a value nests more than {} containers", serde::kMaxDepth);
    const PyTypeObject* type = Py_TYPE(object.ptr());
    if (type == &PyUnicode_Type || type == &PyLong_Type || type == &PyBytes_Type || type == &PyByteArray_Type)
      return to_value(object, Use::save);
    if (type == &PyList_Type) return Value::list(read_items(object, depth));
    if (type == &PyTuple_Type) return Value::tuple(read_items(object, depth));
    if (type == &PySet_Type) return Value::set(read_items(object, depth));
    if (type == &PyFrozenSet_Type) return Value::frozenset(read_items(object, depth));
    if (type == &PyDict_Type) return Value::dict(read_entries(object, depth));
    if (type == &PyODict_Type)
      return Value::ordered_dict(read_entries(object, depth), read_entries(object.attr("__dict__"), depth));
    if (object.type().is(counter_))
      return ValueAccess::tagged(detail::Tag::counter, {Value::dict(read_entries(object, depth))});
    if (!nb::cast<bool>(is_storable_(object)))
      serde::refuse("an instance of {} could only be loaded by running code", type->tp_name);
    return is_torch_tensor(object) ? read_tensor(object, depth) : to_value(object, Use::save);
  }

  std::vector<Value> read_items(nb::handle container, std::uint32_t depth) {
    const nb::object copy = checked(PySequence_Tuple(container.ptr()));
    std::vector<Value> items;
    items.reserve(nb::len(copy));
    for (const nb::handle item : copy) items.push_back(read(item, depth));
    return items;
  }

  // An OrderedDict keeps its order beside the dict that it is, so this asks for the items.
  std::vector<Value::Entry> read_entries(nb::handle dict, std::uint32_t depth) {
    const nb::object copy = checked(PyMapping_Items(dict.ptr()));
    std::vector<Value::Entry> entries;
    entries.reserve(nb::len(copy));
    for (const nb::handle item : copy) {
      Value key = read(PyTuple_GET_ITEM(item.ptr(), 0), depth);
      entries.emplace_back(std::move(key), read(PyTuple_GET_ITEM(item.ptr(), 1), depth));
    }
    return entries;
  }

  Value read_tensor(nb::handle tensor, std::uint32_t depth) {
    if (!tensors_) tensors_ = torch_files().attr("Tensors")();
    const nb::object parts = tensors_.attr("take_apart")(tensor);
    const nb::object tag_name = parts.attr("tag");
    const detail::Tag tag = core::find_tag(nb::cast<std::string_view>(tag_name));
    const nb::object items = parts.attr("items");
    Value value = tag == detail::Tag::none ? to_value(nb::object(items[0]), Use::save)
                                           : ValueAccess::tagged(tag, read_items(items, depth));
    const int traits = (nb::cast<bool>(parts.attr("is_parameter")) ? detail::kParameter : 0) |
                       (nb::cast<bool>(tensor.attr("requires_grad")) ? detail::kRequiresGrad : 0);
    // The values of a sparse tensor have been through here, and may be negated.
    serde::file::Annotation annotation = serde::file::annotation_of(value);
    annotation.is_negated |= nb::cast<bool>(parts.attr("is_negated"));
    if (const nb::object attributes = tensor.attr("__dict__"); nb::len(attributes) != 0)
      annotation.attributes = Value::dict(read_entries(attributes, depth));
    return serde::file::with_annotation(serde::file::with_traits(value, 0, static_cast<std::uint8_t>(traits)),
                                        std::move(annotation));
  }

  const nb::object counter_ = nb::module_::import_("collections").attr("Counter");
  const nb::object is_storable_ = nb::module_::import_("tensorcall._files").attr("is_storable");
  // Null until the first tensor of PyTorch's.
  nb::object tensors_;
  std::unordered_map<PyObject*, Seen> seen_;
};

// Puts their Python objects in the place of a loaded value's tensors and bytearrays.
class FileValueBuilder {
 public:
  FileValueBuilder(std::span<const serde::SharedRecord> records, const Receiver& receiver)
      : receiver_(receiver) {
    for (const serde::SharedRecord& record : records) records_[record.viewed.data()] = &record;
  }

  void replace_in(Value& value) {
    if (value.kind() < Value::Kind::bytearray) return;
    const auto [entry, is_new] = seen_.try_emplace(identity_of(value), Seen{value, value});
    Value& result = entry->second.result;
    if (is_new && serde::file::elements_of(value) != nullptr) {
      result = build_tensor(value);
    } else if (is_new && value.kind() == Value::Kind::bytearray) {
      result = kept(to_python(value, receiver_));
    } else if (is_new) {
      replace_within(value);
    }
    value = result;
  }

  Value take_attributes() { return Value::list(std::move(attributes_)); }

 private:
  struct Seen {
    // It keeps its address from being used again.
    Value original;
    Value result;
  };

  static const void* identity_of(const Value& value) noexcept {
    if (value.kind() == Value::Kind::bytearray) return ValueAccess::buffer(value).storage();
    if (value.kind() == Value::Kind::tensor) return &ValueAccess::tensor(value);
    return &ValueAccess::container(value);
  }

  void replace_within(const Value& container) {
    if (container.kind() < Value::Kind::dict) {
      for (Value& item : ValueAccess::sequence(container).items) replace_in(item);
      return;
    }
    for (auto* entries : {&ValueAccess::dict(container).entries, &ValueAccess::dict(container).attributes}) {
      for (auto& [key, item] : *entries) {
        replace_in(key);
        replace_in(item);
      }
    }
  }

  Value build_tensor(const Value& annotated) {
    Value attributes = serde::file::annotation_of(annotated).attributes;
    // A tensor that kept its annotation would keep all that the attributes refer to.
    const Value tensor = serde::file::with_annotation(annotated, {});
    const bool is_sparse = ValueAccess::tag(tensor) == detail::Tag::sparse;
    if (is_sparse) replace_within(tensor);
    nb::object object = to_python(tensor, receiver_);
    if (!is_sparse && is_torch_tensor(object)) {
      const detail::TensorBody& elements = ValueAccess::tensor(*serde::file::elements_of(tensor));
      share_storage(object, elements);
      if ((elements.traits & detail::kParameter) != 0 && tensor.kind() != Value::Kind::tensor)
        object = torch_files().attr("as_parameter")(object);
    }
    if (!attributes.is_none()) {
      replace_in(attributes);
      attributes_.push_back(Value::tuple({kept(object), std::move(attributes)}));
    }
    return kept(object);
  }

  // To PyTorch, tensors are tied only if they have one storage. Otherwise torch.save and deepcopy part them.
  void share_storage(nb::handle object, const detail::TensorBody& view) {
    const auto after = records_.upper_bound(view.data);
    if (view.numel == 0 || after == records_.begin()) return;
    const serde::SharedRecord& record = *std::prev(after)->second;
    const auto offset =
        reinterpret_cast<std::uintptr_t>(view.data) - reinterpret_cast<std::uintptr_t>(record.viewed.data());
    if (offset >= record.viewed.size()) return;
    nb::object& bytes = whole_records_[record.stored.data()];
    if (!bytes)
      bytes =
          to_python(Tensor(record.stored, DType::uint8, {record.stored.size()}), {.kind = detail::kTorch});
    nb::list strides;
    for (const std::int64_t stride : view.strides) strides.append(stride);
    torch_files().attr("move_to")(object, bytes, offset / element_size(view.dtype), strides,
                                  record.viewed.data() != record.stored.data());
  }

  const Receiver& receiver_;
  std::map<const std::byte*, const serde::SharedRecord*> records_;
  std::unordered_map<const std::byte*, nb::object> whole_records_;
  std::unordered_map<const void*, Seen> seen_;
  std::vector<Value> attributes_;
};

}  // namespace

Value to_file_value(nb::handle object) { return FileValueReader().read(object); }

nb::object from_file_value(serde::Loaded loaded, const Receiver& receiver) {
  FileValueBuilder builder(loaded.shared_records, receiver);
  builder.replace_in(loaded.value);
  // In one go, so that a container is the same object in both.
  return to_python(Value::tuple({std::move(loaded.value), builder.take_attributes()}), receiver);
}

}  // namespace tensorcall::python
