#include <nanobind/stl/string_view.h>

#include <unordered_map>

#include <fmt/core.h>

#include <tensorcall/detail/value_access.h>
#include <tensorcall/error.h>

#include "core/values/tags.h"
#include "python/native/convert/dlpack.h"
#include "python/native/convert/numpy.h"
#include "python/native/convert/torch.h"
#include "python/native/convert/values.h"
#include "python/native/errors.h"
#include "python/native/memory/allocations.h"
#include "python/native/memory/gift.h"
#include "python/native/references.h"
#include "serde/pickle/opcodes.h"

namespace tensorcall::python {
namespace {

using namespace nb::literals;
using detail::Tag;
using detail::ValueAccess;

Bytes bytes_in(nb::object owner, const void* data, Py_ssize_t size) {
  return Bytes(Buffer(data, static_cast<std::size_t>(size), owned_by(std::move(owner))));
}

Value read_bytes(nb::handle object) {
  Bytes bytes = bytes_in(nb::borrow(object), PyBytes_AS_STRING(object.ptr()), PyBytes_GET_SIZE(object.ptr()));
  bytes.buffer().storage()->mark_stable();
  return bytes;
}

Value read_big_integer(nb::handle object) {
  const auto size = nb::cast<std::size_t>(object.attr("bit_length")()) / 8 + 1;
  const auto digits = nb::borrow<nb::bytes>(object.attr("to_bytes")(size, "little", "signed"_a = true));
  return Value::big_integer(std::as_bytes(std::span(digits.c_str(), size)));
}

Value read_text(nb::handle object) {
  if (PyUnicode_IS_ASCII(object.ptr())) return nb::cast<std::string_view>(object);
  const auto utf8 =
      nb::borrow<nb::bytes>(checked(PyUnicode_AsEncodedString(object.ptr(), "utf-8", "surrogatepass")));
  return std::string_view(utf8.c_str(), utf8.size());
}

// The view keeps it from being resized.
Value read_bytearray(nb::handle object) {
  const nb::object view = checked(PyMemoryView_FromObject(object.ptr()));
  return Value::bytearray(
      bytes_in(view, PyByteArray_AS_STRING(object.ptr()), PyByteArray_GET_SIZE(object.ptr())));
}

// The same memory as another dtype of that size.
Value retyped(const Value& tensor, std::string_view name, bool is_scalar) {
  const detail::TensorBody& body = ValueAccess::tensor(tensor);
  return ValueAccess::make(Value::Kind::tensor,
                           detail::make_ref<const detail::TensorBody>(
                               Buffer(body.buffer), dtype_named(name), body.shape, body.strides,
                               body.traits | (is_scalar ? detail::kScalar : 0)));
}

Value shared(Value tensor) {
  std::optional<Value> own = tensor.kind() == Value::Kind::tensor ? on_own_memory(tensor) : std::nullopt;
  return own ? Value(share(ValueAccess::take_tensor(*own))) : std::move(tensor);
}

// Reads the objects of one message. Any call into Python lets other threads change them, so every item is
// held while it is read.
class Reader {
 public:
  // The last two may be null. With an exposure and no snapshot, all that takes Python code to read is
  // foreign.
  Reader(Use use, nb::handle classes, Exposure* exposure, Snapshot* snapshot = nullptr) noexcept
      : use_(use),
        classes_(classes),
        exposure_(exposure),
        snapshot_(snapshot),
        copies_{.to_host = use == Use::save} {}

  // The first object that only a pickle can hold. What was read is of no use once there is one.
  const nb::object& foreign() const noexcept { return foreign_; }

  Value read(nb::handle object, std::uint32_t depth = 0) {
    if (foreign_) return {};
    PyObject* raw = object.ptr();
    const PyTypeObject* type = Py_TYPE(raw);
    if (type == &PyUnicode_Type) {
      const bool is_long = std::cmp_greater_equal(PyUnicode_GET_LENGTH(raw), serde::kLongText);
      return is_long ? read_once(object, depth + 1, &Reader::read_long) : read_text(object);
    }
    if (type == &PyLong_Type) {
      int overflow = 0;
      const long long number = PyLong_AsLongLongAndOverflow(raw, &overflow);
      return overflow == 0 ? Value(number) : read_once(object, depth + 1, &Reader::read_long);
    }
    if (type == &PyFloat_Type) return PyFloat_AS_DOUBLE(raw);
    if (type == &PyBool_Type) return raw == Py_True;
    if (raw == Py_None) return {};
    if (type == &PyBytes_Type) return read_bytes(object);
    if (type == &PyByteArray_Type) {
      note_untied(object);
      return exposed(read_bytearray(object));
    }
    if (type == &PyComplex_Type)
      return std::complex(PyComplex_RealAsDouble(raw), PyComplex_ImagAsDouble(raw));
    // The container around it holds one reference, and this reader another.
    const Within within(*this, Py_REFCNT(raw) <= (depth == 0 ? 1 : 2) ? handle_ : among_others());
    if (type == &PyList_Type || type == &PyTuple_Type || type == &PyDict_Type || type == &PyODict_Type ||
        type == &PySet_Type || type == &PyFrozenSet_Type) {
      return read_once(object, depth + 1, &Reader::read_container);
    }
    if (std::optional<Value> tensor = read_tensor(object)) {
      if (ValueAccess::tensor(*tensor).numel == 0) note_untied(object);
      return std::move(*tensor);
    }
    if (const Reference* reference = reference_in(object)) return *reference;
    return read_once(object, depth + 1, &Reader::read_rare);
  }

  // For a reader that has read nothing yet.
  Value read_pickled(Tag tag, nb::handle whole, nb::handle foreign) {
    std::vector<Value> items;
    for (const nb::handle part :
         nb::module_::import_("tensorcall._pickling").attr("dump")(whole, foreign, classes()))
      items.push_back(read(part));
    take_gifts();
    return ValueAccess::tagged(tag, std::move(items));
  }

  // Once nothing is left that could fail.
  void take_gifts() {
    for (const nb::object& gift : gifts_) nb::inst_ptr<Gift>(gift)->hand_over(use_ == Use::send);
  }

 private:
  struct Seen {
    nb::object object;
    // None while it is being read.
    Value value;
  };

  using Handle = Exposure::Handle;

  // Says how the message refers to all that is read in this scope.
  class Within {
   public:
    Within(Reader& reader, Handle handle) noexcept
        : reader_(reader), outer_(std::exchange(reader.handle_, handle)) {}
    Within(const Within&) = delete;
    Within& operator=(const Within&) = delete;
    ~Within() { reader_.handle_ = outer_; }

   private:
    Reader& reader_;
    const Handle outer_;
  };

  nb::handle classes() const noexcept { return classes_ && !is_in_share_ ? classes_ : Py_None; }

  // Asking for `__dict__` would make one. torch.compile leaves notes there, which are for this process alone.
  bool sends_attributes_of(PyObject* object) const {
    PyObject** attributes = classes().is_none() ? nullptr : _PyObject_GetDictPtr(object);
    if (attributes == nullptr || *attributes == nullptr) return false;
    PyObject* name = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(*attributes, &at, &name, nullptr) != 0;) {
      std::string_view text;
      if (!nb::try_cast(nb::handle(name), text) || !text.starts_with("_dynamo_")) return true;
    }
    return false;
  }

  // For a mutable object whose repeats the codec does not tie. A pickle does, if the peers take one.
  void note_untied(nb::handle object) {
    const bool is_repeat = !seen_.try_emplace(object.ptr(), Seen{nb::borrow(object)}).second;
    if (is_repeat && !classes().is_none() && classes_.attr("allow_pickle").ptr() == Py_True)
      foreign_ = nb::borrow(object);
  }

  Handle among_others() const noexcept { return handle_ == Handle::only ? Handle::one_of_several : handle_; }

  bool may_run_python() const noexcept { return exposure_ == nullptr || snapshot_ != nullptr; }
  bool uses_snapshot() const noexcept {
    return snapshot_ != nullptr && !is_in_share_ && handle_ != Handle::borrowed;
  }

  // Nothing unless it is a dense tensor or an array of numbers, and no more than that.
  std::optional<Value> read_tensor(nb::handle object) {
    if (sends_attributes_of(object.ptr())) return std::nullopt;
    const Torch* torch = Torch::if_imported();
    if (uses_snapshot() && (torch == nullptr || !torch->is_subclass(object))) {
      if (std::optional<Value> copy = snapshot_->of(object)) return copy;
    }
    if (std::optional<Value> array = read_array(object))
      return noted(object, std::move(*array), &Exposure::add_array);
    std::optional<Value> tensor =
        torch != nullptr ? torch->read(object, may_run_python() ? &copies_ : nullptr) : std::nullopt;
    if (tensor) return noted(object, std::move(*tensor), &Exposure::add_tensor);
    return std::nullopt;
  }

  Value noted(nb::handle object, Value tensor, void (Exposure::*add)(nb::handle, const Value&, Handle)) {
    if (std::optional<Value> copy = uses_snapshot() ? snapshot_->of(tensor) : std::nullopt)
      return std::move(*copy);
    if (exposure_ != nullptr) {
      (exposure_->*add)(object, tensor, is_in_share_ && on_own_memory(tensor) ? Handle::borrowed : handle_);
    } else if (handle_ == Handle::borrowed) {
      ValueAccess::tensor(tensor).buffer.storage()->mark_stable();
    }
    return tensor;
  }

  // For memory about which nothing more can be found out.
  Value exposed(Value value) {
    if (handle_ == Handle::borrowed && value.kind() == Value::Kind::tensor) {
      ValueAccess::tensor(value).buffer.storage()->mark_stable();
    } else if (exposure_ != nullptr) {
      exposure_->add_other();
    }
    return value;
  }

  Value read_once(nb::handle object, std::uint32_t depth,
                  Value (Reader::*read_new)(nb::handle, std::uint32_t)) {
    if (Py_REFCNT(object.ptr()) <= 2 && depth > 1) return (this->*read_new)(object, depth);
    const auto [entry, is_new] = seen_.try_emplace(object.ptr(), Seen{nb::borrow(object)});
    Value& value = entry->second.value;
    if (is_new) {
      value = (this->*read_new)(object, depth);
    } else if (value.is_none()) {
      foreign_ = nb::borrow(object);
    } else if (value.kind() >= Value::Kind::list) {
      ValueAccess::container(value).aliased = true;
    }
    return value;
  }

  // A Value has a copy of its text or digits, so one that is repeated would take any amount of memory.
  // NOLINTNEXTLINE(readability-convert-member-functions-to-static)
  Value read_long(nb::handle object, std::uint32_t /*depth*/) {
    return PyLong_Check(object.ptr()) ? read_big_integer(object) : read_text(object);
  }

  Value read_container(nb::handle container, std::uint32_t depth) {
    if (depth > serde::kMaxDepth)
      throw SerializationError(fmt::format("a value nests more than {} containers", serde::kMaxDepth));
    const PyTypeObject* type = Py_TYPE(container.ptr());
    if (type == &PyList_Type) return Value::list(read_items(container, depth));
    if (type == &PyTuple_Type) return Value::tuple(read_items(container, depth));
    if (type == &PyDict_Type) return Value::dict(read_entries(container, depth));
    if (type == &PySet_Type) return Value::set(read_items(container, depth));
    if (type == &PyFrozenSet_Type) return Value::frozenset(read_items(container, depth));
    // An OrderedDict keeps its order beside the dict that it is.
    std::vector<Value::Entry> entries;
    entries.reserve(nb::len(container));
    for (const nb::handle item : container.attr("items")()) {
      if (foreign_) break;
      Value key = read(PyTuple_GET_ITEM(item.ptr(), 0), depth);
      entries.emplace_back(std::move(key), read(PyTuple_GET_ITEM(item.ptr(), 1), depth));
    }
    const Within attributes(*this, among_others());
    return Value::ordered_dict(std::move(entries), read_entries(nb::getattr(container, "__dict__"), depth));
  }

  std::vector<Value> read_items(nb::handle container, std::uint32_t depth) {
    std::vector<Value> items;
    items.reserve(nb::len(container));
    for (const nb::handle item : container) {
      if (foreign_) break;
      items.push_back(read(item, depth));
    }
    return items;
  }

  std::vector<Value::Entry> read_entries(nb::handle dict, std::uint32_t depth) {
    std::vector<Value::Entry> entries;
    entries.reserve(nb::len(dict));
    PyObject* key = nullptr;
    PyObject* item = nullptr;
    for (Py_ssize_t at = 0; !foreign_ && PyDict_Next(dict.ptr(), &at, &key, &item) != 0;) {
      const nb::object held = nb::borrow(item);
      Value first = read(nb::borrow(key), depth);
      entries.emplace_back(std::move(first), read(held, depth));
    }
    return entries;
  }

  Value read_rare(nb::handle object, std::uint32_t depth) {
    const nb::object parts =
        may_run_python() ? nb::module_::import_("tensorcall._values").attr("take_apart")(object, classes())
                         : nb::none();
    if (parts.is_none()) {
      foreign_ = nb::borrow(object);
      return {};
    }
    const nb::object form = parts[0];
    const nb::object items = parts[1];
    const auto name = nb::cast<std::string_view>(form);
    const Within within(*this, name == "borrowed" ? Handle::borrowed : among_others());
    if (name == "same" || name == "borrowed") return read(nb::object(items[0]), depth);
    if (name == "dlpack")
      return read_exported(object,
                           from_dlpack(nb::object(items[0]), items[0], nb::cast<std::uint8_t>(items[1])));
    if (name == "gift") return exposed(nb::inst_ptr<Gift>(gifts_.emplace_back(items[0]))->tensor());
    if (name == "shared") return read_shared(nb::object(items[0]), depth);
    std::vector<Value> values = read_items(items, depth);
    if (name == "retyped") return retyped(values.at(0), values.at(1).text(), values.at(2) == true);
    return ValueAccess::tagged(core::find_tag(name), std::move(values));
  }

  // The snapshot may have the exporter, or the tensor that it wraps. On a GPU that tensor's copy is of no
  // use, since it was not ordered after the exporter's stream.
  Value read_exported(nb::handle exporter, Value tensor) {
    std::optional<Value> copy = uses_snapshot() ? snapshot_->of(exporter) : std::nullopt;
    if (!copy && uses_snapshot() && ValueAccess::tensor(tensor).buffer.device().is_cpu())
      copy = snapshot_->of(tensor);
    return copy ? std::move(*copy) : exposed(std::move(tensor));
  }

  Value read_shared(nb::handle object, std::uint32_t depth) {
    is_in_share_ = true;
    Value tensor = read(object, depth);
    is_in_share_ = false;
    return shared(std::move(tensor));
  }

  const Use use_;
  const nb::handle classes_;
  Exposure* const exposure_;
  Snapshot* const snapshot_;
  Handle handle_ = Handle::only;
  bool is_in_share_ = false;
  Torch::Copies copies_;
  std::vector<nb::object> gifts_;
  std::unordered_map<PyObject*, Seen> seen_;
  nb::object foreign_;
};

Value read_one(nb::handle object, Use use, nb::handle classes, Exposure* exposure, Snapshot* snapshot) {
  Reader reader(use, classes, exposure, snapshot);
  Value value = reader.read(object);
  if (reader.foreign())
    return Reader(use, classes, exposure, snapshot).read_pickled(Tag::pickled, object, reader.foreign());
  reader.take_gifts();
  return value;
}

}  // namespace

DType dtype_named(std::string_view name) {
  for (std::size_t index = 0; index != detail::kDTypeCount; ++index) {
    if (to_string(static_cast<DType>(index)) == name) return static_cast<DType>(index);
  }
  throw UsageError(fmt::format("this release does not know the dtype {}", name));
}

Value to_value(nb::handle object, Use use, nb::handle classes) {
  return read_one(object, use, classes, nullptr, nullptr);
}

std::optional<Value> to_value_if_common(nb::handle object, nb::handle classes, Exposure& exposure) {
  Reader reader(Use::send, classes, &exposure);
  Value value = reader.read(object);
  return reader.foreign() ? std::nullopt : std::optional(std::move(value));
}

Value to_value(nb::handle object, nb::handle classes, Exposure& exposure, Snapshot& snapshot) {
  return read_one(object, Use::send, classes, &exposure, &snapshot);
}

void to_values(const nb::tuple& args, const nb::dict& kwargs, Use use, nb::handle classes,
               detail::Values& values) {
  if (args.size() == 1 && kwargs.empty()) return values.push_back(to_value(args[0], use, classes));
  Reader reader(use, classes, nullptr);
  for (const nb::handle argument : args) values.push_back(reader.read(argument));
  if (!kwargs.empty()) {
    std::vector<Value> items;
    for (const auto& [name, argument] : kwargs) {
      items.push_back(read_text(name));
      items.push_back(reader.read(argument));
    }
    values.push_back(ValueAccess::tagged(Tag::keywords, std::move(items)));
  }
  if (!reader.foreign()) return reader.take_gifts();
  values.clear();
  values.push_back(Reader(use, classes, nullptr)
                       .read_pickled(Tag::pickled_arguments, nb::make_tuple(args, kwargs), reader.foreign()));
}

}  // namespace tensorcall::python
