#include <map>
#include <optional>
#include <tuple>
#include <unordered_map>
#include <vector>

#include <fmt/core.h>

#include <tensorcall/detail/value_access.h>
#include <tensorcall/error.h>

#include "core/values/tags.h"
#include "python/native/convert/landing.h"
#include "python/native/convert/pickle_check.h"
#include "python/native/convert/torch.h"
#include "python/native/convert/values.h"
#include "python/native/errors.h"
#include "python/native/references.h"
#include "serde/pickle/tensor_dedup.h"

namespace tensorcall::python {
namespace {

using namespace nb::literals;
using detail::Tag;
using detail::ValueAccess;
using Kind = Value::Kind;

// From this size on, a string that a message refers to twice is built once.
constexpr std::size_t kLongString = 128;
// NumPy makes several objects of each field of a dtype.
constexpr std::uint64_t kValuesPerDescription = 64;

void check(int status) {
  if (status != 0) throw nb::python_error();
}

// Builds the objects of one message, which must outlive it.
class Builder {
 public:
  explicit Builder(const Receiver& receiver) noexcept
      : receiver_(receiver), allowance_(receiver.max_values), landing_(receiver.kind) {}

  // Comes before any code can use what has been built.
  void finish() { landing_.finish(); }

  nb::object build(const Value& value) {
    switch (value.kind()) {
      case Kind::none:
        return nb::none();
      case Kind::boolean:
        return nb::bool_(ValueAccess::integer(value) != 0);
      case Kind::integer:
        return nb::int_(ValueAccess::integer(value));
      case Kind::real:
        return nb::float_(ValueAccess::number(value).real());
      case Kind::complex:
        return checked(
            PyComplex_FromDoubles(ValueAccess::number(value).real(), ValueAccess::number(value).imag()));
      case Kind::big_integer:
      case Kind::text:
      case Kind::bytes:
      case Kind::bytearray:
        return ValueAccess::bytes(value).size() < kLongString ? build_string(value)
                                                              : build_long_string(value);
      case Kind::tensor:
        return build_tied(value);
      case Kind::reference:
        return nb::cast(value.as<Reference>());
      case Kind::object:
        return kept_in(value);
      default:
        if (!ValueAccess::container(value).aliased) return build_container(value);
        nb::object& known = built().aliases[&ValueAccess::container(value)];
        if (!known) known = build_container(value);
        return known;
    }
  }

  nb::object build(const Value& value, nb::handle into) {
    if (!into || into.is_none()) return build(value);
    if (value.kind() == Kind::tensor) return view_of(value, receiver_.kind);
    if (value.kind() == Kind::dict || value.kind() == Kind::ordered_dict) return build_dict(value, into);
    if (value.kind() == Kind::list) return checked(PySequence_List(build_tuple(value.items(), into).ptr()));
    const bool is_tuple = value.kind() == Kind::tuple && ValueAccess::tag(value) == Tag::none;
    return is_tuple ? build_tuple(value.items(), into) : build(value);
  }

  nb::object build_tuple(std::span<const Value> items, nb::handle into = {}) {
    nb::object tuple = checked(PyTuple_New(std::ssize(items)));
    for (std::size_t i = 0; i != items.size(); ++i)
      PyTuple_SET_ITEM(tuple.ptr(), i, build(items[i], item_of(into, i)).release().ptr());
    return tuple;
  }

  nb::object unpickle(const Value& value) {
    if (!receiver_.classes) throw SerializationError("it holds a pickled object");
    const nb::object parts = build_tuple(value.items());
    finish();
    const nb::object reader = receiver_.classes.attr("reader")(*parts);
    if (value.items()[1].kind() != Kind::bytes) throw SerializationError("its pickle is not bytes");
    // Python's copy, which a peer that shares memory with this process cannot change.
    const auto stream = nb::borrow<nb::bytes>(parts[1]);
    check_pickle(std::as_bytes(std::span(stream.c_str(), stream.size())), value.items()[2], reader,
                 allowance_);
    return reader.attr("load")();
  }

 private:
  // What the message may refer to again. Most small ones have nothing of the kind.
  struct Built {
    std::unordered_map<const detail::ContainerBody*, nb::object> aliases;
    std::map<std::tuple<const std::byte*, std::size_t, Kind>, nb::object> strings;
    serde::TensorDedup ties;
    std::vector<nb::object> tensors;
    // Those with other traits than the first of their tie.
    std::map<std::pair<std::size_t, std::uint8_t>, nb::object> variants;
  };

  Built& built() { return built_ ? *built_ : built_.emplace(Built()); }

  static nb::object build_string(const Value& value) {
    const auto* bytes = reinterpret_cast<const char*>(ValueAccess::bytes(value).data());
    const auto size = std::ssize(ValueAccess::bytes(value));
    if (value.kind() == Kind::text) return checked(PyUnicode_DecodeUTF8(bytes, size, "surrogatepass"));
    if (value.kind() == Kind::bytes) return checked(PyBytes_FromStringAndSize(bytes, size));
    if (value.kind() == Kind::bytearray) return checked(PyByteArray_FromStringAndSize(bytes, size));
    return nb::handle(&PyLong_Type).attr("from_bytes")(nb::bytes(bytes, size), "little", "signed"_a = true);
  }

  nb::object build_long_string(const Value& value) {
    const std::span<const std::byte> bytes = ValueAccess::bytes(value);
    nb::object& known = built().strings[{bytes.data(), bytes.size(), value.kind()}];
    if (!known) known = build_string(value);
    return known;
  }

  // For a value that Python will walk, as it does to hash it, however often that repeats a shared part. A
  // file may repeat more than a message may.
  void pay_for_walk(const Value& value, std::uint64_t price = 1, bool is_shared = false) {
    if (is_shared) allowance_.spend(price);
    if (value.kind() < Kind::list || value.kind() >= Kind::dict) return;
    for (const Value& item : value.items())
      pay_for_walk(item, price, is_shared || ValueAccess::container(value).aliased);
  }

  // For a container whose items Python will copy, as it does to make a deque.
  void pay_for_copy(const Value& value) {
    if (value.kind() >= Kind::list && ValueAccess::container(value).aliased)
      allowance_.spend(value.kind() < Kind::dict ? value.items().size() : value.entries().size());
  }

  nb::object build_dict(const Value& value, nb::handle into = {}) {
    if (value.kind() == Kind::dict) return fill(nb::dict(), value.entries(), into);
    nb::object dict = fill(checked(PyODict_New()), value.entries(), into);
    if (!value.attributes().empty()) fill(dict.attr("__dict__"), value.attributes());
    return dict;
  }

  nb::object build_container(const Value& value) {
    if (value.kind() == Kind::dict || value.kind() == Kind::ordered_dict) return build_dict(value);
    const Tag tag = ValueAccess::tag(value);
    if (tag == Tag::pickled) return unpickle(value);
    if (tag == Tag::numpy_array && !value.items().empty())
      pay_for_walk(value.items()[0], kValuesPerDescription);
    if (tag == Tag::standard) {
      for (const Value& part : value.items()) pay_for_copy(part);
    }
    if (value.kind() == Kind::set || value.kind() == Kind::frozenset) {
      for (const Value& item : value.items()) pay_for_walk(item);
    }
    nb::object items = build_tuple(value.items());
    if (value.kind() == Kind::list) return checked(PySequence_List(items.ptr()));
    if (value.kind() == Kind::set) return checked(PySet_New(items.ptr()));
    if (value.kind() == Kind::frozenset) return checked(PyFrozenSet_New(items.ptr()));
    if (tag == Tag::none) return items;
    finish();
    return nb::module_::import_("tensorcall._values")
        .attr("put_together")(to_message(core::name_of(tag)), items, receiver_.kind == detail::kNumpy);
  }

  nb::object fill(nb::object dict, std::span<const Value::Entry> entries, nb::handle into = {}) {
    for (const auto& [key, item] : entries) {
      pay_for_walk(key);
      const nb::object name = build(key);
      const nb::handle target =
          into && PyDict_Check(into.ptr()) ? PyDict_GetItem(into.ptr(), name.ptr()) : nullptr;
      check(PyObject_SetItem(dict.ptr(), name.ptr(), build(item, target).ptr()));
    }
    return dict;
  }

  // Tied tensors become one object, so that a shared parameter gathers one gradient.
  nb::object build_tied(const Value& tensor) {
    const detail::TensorBody& body = ValueAccess::tensor(tensor);
    const detail::Storage* storage = body.buffer.storage();
    if (ValueAccess::unique(tensor) && storage != nullptr && storage->unique()) return build_tensor(tensor);
    Built& known = built();
    const std::size_t number = known.ties.add(body);
    if (number == known.tensors.size()) return known.tensors.emplace_back(build_tensor(tensor));
    if (known.ties[number].traits == body.traits) return known.tensors[number];
    nb::object& variant = known.variants[{number, body.traits}];
    if (!variant) variant = build_tensor(tensor);
    return variant;
  }

  nb::object build_tensor(const Value& tensor) { return landing_.land(tensor); }

  const Receiver& receiver_;
  Allowance allowance_;
  Landing landing_;
  std::optional<Built> built_;
};

Arguments build_arguments(Builder& builder, std::span<const Value> all) {
  const Tag tag = all.empty() ? Tag::none : ValueAccess::tag(all.back());
  if (tag == Tag::pickled_arguments) {
    const nb::object both = builder.unpickle(all.back());
    // Before them there may be the value of a reference.
    return {builder.build_tuple(all.first(all.size() - 1)) + nb::tuple(both[0]),
            checked(PyDict_Copy(nb::object(both[1]).ptr()))};
  }
  if (tag != Tag::keywords) return {builder.build_tuple(all)};
  Arguments arguments{builder.build_tuple(all.first(all.size() - 1)), nb::dict()};
  const std::span<const Value> items = all.back().items();
  for (std::size_t i = 1; i < items.size(); i += 2)
    arguments.kwargs[builder.build(items[i - 1])] = builder.build(items[i]);
  return arguments;
}

}  // namespace

std::uint8_t tensor_kind(nb::handle name) {
  if (name.is_none()) return 0;
  if (name.equal(nb::str("numpy"))) return detail::kNumpy;
  if (!name.equal(nb::str("torch")))
    throw UsageError(
        fmt::format("tensors is {}, but must be 'torch', 'numpy' or None", from_message(nb::repr(name))));
  if (Torch::if_installed() == nullptr) throw UsageError("tensors is 'torch', but PyTorch is not installed");
  return detail::kTorch;
}

nb::object to_python(const Value& value, const Receiver& receiver, nb::handle into) {
  Builder builder(receiver);
  nb::object object = builder.build(value, into);
  builder.finish();
  return object;
}

nb::handle item_of(nb::handle into, std::size_t index) noexcept {
  const bool has_it = into && PyList_Check(into.ptr()) && std::cmp_less(index, PyList_GET_SIZE(into.ptr()));
  return has_it ? PyList_GET_ITEM(into.ptr(), index) : nullptr;
}

Arguments to_arguments(const detail::Values& values, const Receiver& receiver) {
  Builder builder(receiver);
  Arguments arguments = build_arguments(builder, values);
  builder.finish();
  return arguments;
}

}  // namespace tensorcall::python
