#include "serde/file/data_pkl_writer.h"

#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>

#include <tensorcall/convert.h>

#include "core/trace/text.h"
#include "serde/file/annotation.h"
#include "serde/file/data_pkl_reader.h"
#include "serde/file/numpy.h"
#include "serde/file/system.h"
#include "serde/torch/data_pkl_writer.h"
#include "serde/torch/names.h"

namespace tensorcall::serde::file {
namespace {

using Access = detail::ValueAccess;
using detail::Tag;
using detail::TensorBody;
using Kind = Value::Kind;

// Well within the reader's limit, which also counts the arguments that rebuild a tensor.
constexpr std::uint32_t kDeepest = 500;

// weights_only lacks the opcode LONG4.
constexpr std::size_t kLongestInteger = 255;

// A frozenset is written as a set, which Python cannot hash.
void check_key(const Value& key) {
  if (key.kind() == Kind::frozenset) {
    refuse("torch.load cannot read a frozenset as a key or in a set: use a tuple");
  }
  if (key.kind() != Kind::tuple) return;
  for (const Value& item : key.items()) check_key(item);
}

const TensorBody& tensor_in(const Value& value) {
  if (value.kind() != Kind::tensor) detail::throw_mismatch("a tensor", value);
  const TensorBody& tensor = Access::tensor(value);
  if (!tensor.buffer.device().is_cpu()) refuse("only CPU tensors can be saved: copy it to host memory first");
  if (tensor.shape.size() > kMaxRank) refuse("a tensor can have {} dimensions at most", kMaxRank);
  return tensor;
}

std::span<const Value> parts_of(const Value& tagged, std::size_t fewest) {
  if (tagged.items().size() < fewest) refuse("a tagged tuple lacks some of its items");
  return tagged.items();
}

class IndexWriter final : public TorchWriter {
 public:
  IndexWriter(ByteVector& out, Records& records) : TorchWriter(out), records_(records) {}

  // Maps memo keys to the types that their values had.
  Value take_types() { return Value::dict(std::move(types_)); }
  // The last one that it began to write.
  const Value* current() const noexcept { return current_; }

 private:
  // An address, a size and a kind.
  using Identity = std::tuple<const void*, std::size_t, Kind>;

  struct Written {
    std::uint32_t key;
    // In bytes of pickle, with every reference in it expanded.
    std::uint64_t length;
  };

  void write(const Value& value, std::uint32_t depth) override {
    current_ = &value;
    if (depth > kDeepest) refuse("containers can nest {} deep at most", kDeepest);
    if (++count_ % kValuesPerCheck == 0) check_interruption();
    const std::optional<Identity> identity = identity_of(value);
    if (const auto known = identity ? written_.find(*identity) : written_.end(); known != written_.end()) {
      repeated_ += known->second.length;
      if (repeated_ > kMostRepeated + kFreeRepeats / 2 * out().size())
        refuse(
            "shared containers or strings are repeated so often that loading would refuse the file as a "
            "bomb");
      return write_fetch(known->second.key);
    }
    const std::uint64_t start = out().size() + repeated_;
    Value type = write_equivalent(value, depth);
    if (!identity && type.is_none()) return;
    const std::uint32_t key = new_key();
    put(out(), Op::long_binput, key);
    if (identity) written_[*identity] = {key, out().size() + repeated_ - start};
    if (!type.is_none()) types_.emplace_back(key, std::move(type));
  }

  // What tells a value from an equal one, if the pickle is to keep that: because it can change in Python, or
  // to save room.
  static std::optional<Identity> identity_of(const Value& value) {
    const Kind kind = value.kind();
    if (kind == Kind::tensor) return Identity(&Access::tensor(value), 0, kind);
    if (kind >= Kind::list && Access::container(value).aliased)
      return Identity(&Access::container(value), 0, kind);
    if (kind != Kind::text && kind != Kind::bytes && kind != Kind::bytearray) return std::nullopt;
    const ByteSpan bytes = Access::bytes(value);
    if (kind != Kind::bytearray && bytes.size() < kLongText) return std::nullopt;
    if (!bytes.empty()) return Identity(bytes.data(), bytes.size(), kind);
    const void* owner = Access::buffer(value).storage();
    return owner != nullptr ? std::optional(Identity(owner, 0, kind)) : std::nullopt;
  }

  // Returns None, or if torch.load will find another type, what restores this one.
  Value write_equivalent(const Value& value, std::uint32_t depth) {
    switch (value.kind()) {
      case Kind::big_integer:
        if (value.bytes().size() > kLongestInteger)
          refuse("torch.load cannot read an integer of more than {} bytes: use int.to_bytes",
                 kLongestInteger);
        break;
      case Kind::bytes:
        write_latin1(value.bytes());
        return {};
      case Kind::bytearray:
        call("builtins", "bytearray", [&] { write_latin1(value.bytes()); });
        return {};
      case Kind::tensor:
        return write_array_or_tensor(tensor_in(value), depth);
      case Kind::set:
      case Kind::frozenset:
        for (const Value& item : value.items()) check_key(item);
        call("builtins", "set", [&] {
          put(out(), Op::empty_list, Op::mark);
          write_items(value.items(), depth + 1);
          put(out(), Op::appends);
        });
        return value.kind() == Kind::set ? Value() : Value::tuple({"frozenset"});
      case Kind::tuple:
        if (Access::tag(value) != Tag::none) return write_tagged(value, depth + 1);
        break;
      case Kind::dict:
      case Kind::ordered_dict:
        for (const auto& [key, item] : value.entries()) check_key(key);
        break;
      default:
        break;
    }
    TorchWriter::write(value, depth);
    return {};
  }

  Value write_tagged(const Value& value, std::uint32_t depth) {
    switch (Access::tag(value)) {
      case Tag::counter:
        call("collections", "Counter", [&] { write(parts_of(value, 1)[0], depth); });
        return {};
      case Tag::torch_size:
        write_size(value, depth);
        return {};
      case Tag::torch_device:
        call("torch", "device", [&] { write_text(parts_of(value, 1)[0].text()); });
        return {};
      case Tag::torch_dtype: {
        const std::string_view name = parts_of(value, 1)[0].text();
        if (!find_dtype(name)) refuse("the dtype torch.{} is unknown", printable(name));
        write_global("torch", name);
        return {};
      }
      case Tag::sparse:
        write_sparse(parts_of(value, 5), depth);
        return {};
      case Tag::quantized:
        write_quantized(parts_of(value, 3), depth);
        return {};
      case Tag::numpy_array:
        return write_opaque_array(parts_of(value, 4));
      case Tag::pickled:
        refuse("an instance of {} could only be loaded by running code: convert it to plain data and tensors",
               std::string(parts_of(value, 1)[0].text()));
      case Tag::actor:
        refuse("an actor means nothing outside its group, and cannot be stored");
      default:
        refuse("the arguments of a call cannot be saved");
    }
  }

  template <class Write>
  void call(std::string_view module, std::string_view name, Write write_arguments) {
    write_global(module, name);
    put(out(), Op::mark);
    write_arguments();
    put(out(), Op::tuple, Op::reduce);
  }

  // Protocol 2 writes each byte as the character of that number. Python itself writes b"" as a call of
  // `bytes`, which weights_only refuses.
  void write_latin1(ByteSpan bytes) {
    std::string text;
    text.reserve(bytes.size());
    for (const unsigned char code : chars_of(bytes)) {
      if (code >= 0x80) text += static_cast<char>(0xc0 | code >> 6);
      text += static_cast<char>(code >= 0x80 ? code & 0xbf : code);
    }
    call("_codecs", "encode", [&] {
      write_text(text);
      write_text("latin1");
    });
  }

  void write_size(const Value& extents, std::uint32_t depth) {
    call("torch", "Size", [&] {
      put(out(), Op::mark);
      write_items(extents.items(), depth);
      put(out(), Op::tuple);
    });
  }

  // Writes the call that rebuilds a tensor, within those that make it a parameter and give it its attributes.
  // `elements` has the traits and the annotation. With `lacks_gradient`, the call itself cannot ask for one.
  template <class Function, class Arguments>
  void write_rebuilt(const TensorBody& elements, bool lacks_gradient, std::uint32_t depth,
                     Function write_function, Arguments write_arguments) {
    const Value& attributes = annotation_of(elements).attributes;
    const bool requires_grad = (elements.traits & detail::kRequiresGrad) != 0;
    const auto write_call = [&] { write_with_attributes({}, depth, write_function, write_arguments); };
    if ((elements.traits & detail::kParameter) != 0) {
      return call("torch._utils",
                  attributes.is_none() ? "_rebuild_parameter" : "_rebuild_parameter_with_state", [&] {
                    write_call();
                    put(out(), requires_grad ? Op::newtrue : Op::newfalse);
                    write_no_hooks();
                    if (!attributes.is_none()) write(attributes, depth + 1);
                  });
    }
    if (!requires_grad || !lacks_gradient)
      return write_with_attributes(attributes, depth, write_function, write_arguments);
    write_with_attributes(
        attributes, depth, [&] { write_global("torch._utils", "_rebuild_device_tensor_from_cpu_tensor"); },
        [&] {
          write_call();
          write_global("torch", to_string(elements.dtype));
          write_text("cpu");
          put(out(), Op::newtrue);
        });
  }

  template <class Function, class Arguments>
  void write_with_attributes(const Value& attributes, std::uint32_t depth, Function write_function,
                             Arguments write_arguments) {
    if (attributes.is_none()) {
      write_function();
      put(out(), Op::mark);
      write_arguments();
      return put(out(), Op::tuple, Op::reduce);
    }
    call("torch._tensor", "_rebuild_from_type_v2", [&] {
      write_function();
      write_global("torch", "Tensor");
      put(out(), Op::mark);
      write_arguments();
      put(out(), Op::tuple);
      write(attributes, depth + 1);
    });
  }

  // Only the elements, as a part of something else.
  void write_plain(const TensorBody& tensor) {
    const Place place = records_.place_of(tensor);
    write_dense_function(tensor, place);
    put(out(), Op::mark);
    write_dense_arguments(tensor, place, tensor.traits & detail::kConjugate,
                          annotation_of(tensor).is_negated);
    put(out(), Op::tuple, Op::reduce);
  }

  Value write_array_or_tensor(const TensorBody& tensor, std::uint32_t depth) {
    if (is_quantized(tensor.dtype)) refuse("a quantized tensor needs its scale and zero point");
    if ((tensor.traits & detail::kScalar) != 0 && !numpy::descr_of(tensor.dtype).empty())
      return write_scalar(numpy::descr_of(tensor.dtype), tensor);
    const Place place = records_.place_of(tensor);
    // PyTorch's function for an untyped storage fails if it is asked for a gradient.
    const bool lacks_gradient =
        (tensor.traits & detail::kParameter) != 0 || storage_of(tensor, place).empty();
    const std::uint8_t traits = lacks_gradient ? tensor.traits & ~detail::kRequiresGrad : tensor.traits;
    write_rebuilt(
        tensor, lacks_gradient, depth, [&] { write_dense_function(tensor, place); },
        [&] { write_dense_arguments(tensor, place, traits, annotation_of(tensor).is_negated); });
    if ((tensor.traits & detail::kJax) != 0) return Value::tuple({"jax"});
    return (tensor.traits & detail::kNumpy) != 0 ? Value::tuple({"ndarray"}) : Value();
  }

  // (descr, shape, bytes, is_scalar)
  Value write_opaque_array(std::span<const Value> parts) {
    const TensorBody& bytes = tensor_in(parts[2]);
    if (parts[3].as<bool>()) return write_scalar(parts[0], bytes);
    write_plain(bytes);
    return Value::tuple({"ndarray", parts[0], parts[1]});
  }

  // As a Python number, it still works as a key, and takes no record of its own.
  Value write_scalar(const Value& descr, const TensorBody& scalar) {
    const Bytes bytes(ByteSpan(scalar.buffer.bytes()));
    write_equivalent(numpy::plain(descr, bytes.buffer().bytes()).value_or(bytes), 0);
    return Value::tuple({"scalar", descr, bytes});
  }

  // (layout, size, values, indices, is_coalesced) or (layout, size, values, compressed indices, plain
  // indices)
  void write_sparse(std::span<const Value> parts, std::uint32_t depth) {
    const TensorBody& values = tensor_in(parts[2]);
    const bool is_coo = parts[0].text() == "sparse_coo";
    const auto write_function = [&] { write_global("torch._utils", "_rebuild_sparse_tensor"); };
    write_rebuilt(values, true, depth, write_function, [&] {
      call("torch.serialization", "_get_layout",
           [&] { write_text(fmt::format("torch.{}", parts[0].text())); });
      put(out(), Op::mark);
      write_plain(tensor_in(parts[3]));
      if (!is_coo) write_plain(tensor_in(parts[4]));
      write_plain(values);
      write_size(parts[1], depth);
      if (is_coo) write(parts[4], depth);
      put(out(), Op::tuple);
    });
  }

  // (integers, scale, zero point) or (integers, scales, zero points, axis)
  void write_quantized(std::span<const Value> parts, std::uint32_t depth) {
    const TensorBody& integers = tensor_in(parts[0]);
    const std::string_view storage = storage_class(integers.dtype, kQuantizedStorageClasses);
    if (storage.empty()) refuse("a tensor of {} cannot be saved: dequantize it", to_string(integers.dtype));
    const auto write_function = [&] { write_global("torch._utils", "_rebuild_qtensor"); };
    write_rebuilt(integers, true, depth, write_function, [&] {
      write_view(integers, records_.place_of(integers), storage);
      put(out(), Op::mark);
      write_global("torch", parts.size() == 3 ? "per_tensor_affine" : "per_channel_affine");
      write_items(parts.subspan(1), depth);
      put(out(), Op::tuple, Op::newfalse);
      write_no_hooks();
    });
  }

  static constexpr std::uint64_t kValuesPerCheck = 4096;

  Records& records_;
  std::map<Identity, Written> written_;
  std::uint64_t repeated_ = 0;
  std::uint64_t count_ = 0;
  std::vector<Value::Entry> types_;
  const Value* current_ = nullptr;
};

// How Python would reach `wanted` from `from`, such as "['model'][3]".
std::optional<std::string> path_to(const Value* wanted, const Value& from, std::set<const void*>& seen) {
  if (wanted == &from) return "";
  if (const Value& attributes = annotation_of(from).attributes; !attributes.is_none()) {
    if (const auto rest = path_to(wanted, attributes, seen)) return ".__dict__" + *rest;
  }
  if (from.kind() < Kind::list || !seen.insert(&Access::container(from)).second) return std::nullopt;
  if (from.kind() < Kind::dict) {
    const bool indexed = from.kind() <= Kind::tuple && Access::tag(from) == Tag::none;
    for (const Value& item : from.items()) {
      if (const auto rest = path_to(wanted, item, seen))
        return (indexed ? fmt::format("[{}]", &item - from.items().data()) : "") + *rest;
    }
    return std::nullopt;
  }
  for (const auto& [key, item] : from.entries()) {
    if (path_to(wanted, key, seen)) return ".keys()";
    const auto rest = path_to(wanted, item, seen);
    if (!rest) continue;
    if (key.kind() == Kind::text) return fmt::format("['{}']{}", key.text(), *rest);
    if (key.kind() == Kind::integer) return fmt::format("[{}]{}", Access::integer(key), *rest);
    return fmt::format("[<{}>]{}", to_string(key.kind()), *rest);
  }
  for (const auto& [name, item] : from.attributes()) {
    if (const auto rest = path_to(wanted, item, seen)) return fmt::format(".{}{}", name.text(), *rest);
  }
  return std::nullopt;
}

// Returns the types.
Value write_pickle(const Value& value, ByteVector& pickle, Records& records) {
  pickle.resize(0);
  IndexWriter writer(pickle, records);
  try {
    writer.dump(value);
  } catch (const SerializationError& error) {
    std::set<const void*> seen;
    refuse("at obj{}: {}", core::escaped_name(path_to(writer.current(), value, seen).value_or(""), 500),
           error.what());
  }
  return writer.take_types();
}

}  // namespace

DataPkl write_data_pkl(const Value& value) {
  DataPkl data_pkl;
  Value types = write_pickle(value, data_pkl.pickle, data_pkl.records);
  // Only now is it known which tensors overlap. Few files have any.
  if (data_pkl.records.join_overlapping()) types = write_pickle(value, data_pkl.pickle, data_pkl.records);
  if (!types.entries().empty()) write_pickle(types, data_pkl.types, data_pkl.records);
  return data_pkl;
}

}  // namespace tensorcall::serde::file
