#include "serde/file/index_writer.h"

#include <map>
#include <set>
#include <string>
#include <unordered_map>

#include <tensorcall/convert.h>

#include "serde/file/index_reader.h"
#include "serde/file/numpy.h"
#include "serde/file/system.h"
#include "serde/torch_names.h"
#include "serde/torch_writer.h"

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
  using TorchWriter::TorchWriter;

  // Maps memo keys to the types that their values had.
  Value take_types() { return Value::dict(std::move(types_)); }
  // The last one that it began to write.
  const Value* current() const noexcept { return current_; }

 private:
  struct Written {
    std::uint32_t key;
    // In bytes of pickle, with every reference in it expanded.
    std::uint64_t length;
  };

  void write(const Value& value, std::uint32_t depth) override {
    current_ = &value;
    if (depth > kDeepest) refuse("containers can nest {} deep at most", kDeepest);
    if (++count_ % kValuesPerCheck == 0) check_interruption();
    const void* identity = identity_of(value);
    if (const auto known = written_.find(identity); known != written_.end()) {
      repeated_ += known->second.length;
      if (repeated_ > kMostRepeated)
        refuse("shared containers are repeated so often that loading would refuse the file as a bomb");
      return write_fetch(known->second.key);
    }
    const std::uint64_t start = out().size() + repeated_;
    Value type = write_equivalent(value, depth);
    if (identity == nullptr && type.is_none()) return;
    const std::uint32_t key = new_key();
    put(out(), Op::long_binput, key);
    if (identity != nullptr) written_[identity] = {key, out().size() + repeated_ - start};
    if (!type.is_none()) types_.emplace_back(key, std::move(type));
  }

  // What tells a value from an equal one, if the pickle is to keep that. As in a message, tied tensors of one
  // kind become one object, so that a shared parameter gathers one gradient.
  const void* identity_of(const Value& value) {
    if (value.kind() == Kind::tensor) {
      const TensorBody& tensor = Access::tensor(value);
      return first_tied_.try_emplace({ties_.add(tensor), tensor.traits}, &tensor).first->second;
    }
    if (value.kind() < Kind::list || !Access::container(value).aliased) return nullptr;
    return &Access::container(value);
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
        return write_array_or_tensor(tensor_in(value));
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

  // Makes a leaf of the tensor that `write_data` writes, if its traits ask for one.
  template <class Write>
  void write_leaf(const TensorBody& tensor, Write write_data) {
    const bool requires_grad = (tensor.traits & detail::kRequiresGrad) != 0;
    if ((tensor.traits & detail::kParameter) != 0) {
      call("torch._utils", "_rebuild_parameter", [&] {
        write_data();
        put(out(), requires_grad ? Op::newtrue : Op::newfalse);
        write_no_hooks();
      });
    } else if (requires_grad) {
      call("torch._utils", "_rebuild_device_tensor_from_cpu_tensor", [&] {
        write_data();
        write_global("torch", to_string(tensor.dtype));
        write_text("cpu");
        put(out(), Op::newtrue);
      });
    } else {
      write_data();
    }
  }

  Value write_array_or_tensor(const TensorBody& tensor) {
    if (is_quantized(tensor.dtype)) refuse("a quantized tensor needs its scale and zero point");
    if ((tensor.traits & detail::kScalar) != 0 && !numpy::descr_of(tensor.dtype).empty())
      return write_scalar(numpy::descr_of(tensor.dtype), tensor);
    // PyTorch's function for the dtypes without a storage class fails if it is asked for a gradient.
    if ((tensor.traits & detail::kParameter) != 0 || storage_class(tensor.dtype).empty()) {
      write_leaf(tensor, [&] { write_dense(tensor, tensor.traits & ~detail::kRequiresGrad); });
    } else {
      write_dense(tensor, tensor.traits);
    }
    return (tensor.traits & detail::kNumpy) != 0 ? Value::tuple({"ndarray"}) : Value();
  }

  // (descr, shape, bytes, is_scalar)
  Value write_opaque_array(std::span<const Value> parts) {
    const TensorBody& bytes = tensor_in(parts[2]);
    if (parts[3].as<bool>()) return write_scalar(parts[0], bytes);
    write_dense(bytes, 0);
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
    write_leaf(values, [&] {
      call("torch._utils", "_rebuild_sparse_tensor", [&] {
        call("torch.serialization", "_get_layout",
             [&] { write_text(fmt::format("torch.{}", parts[0].text())); });
        put(out(), Op::mark);
        write_dense(tensor_in(parts[3]), 0);
        if (!is_coo) write_dense(tensor_in(parts[4]), 0);
        write_dense(values, values.traits & ~detail::kRequiresGrad);
        write_size(parts[1], depth);
        if (is_coo) write(parts[4], depth);
        put(out(), Op::tuple);
      });
    });
  }

  // (integers, scale, zero point) or (integers, scales, zero points, axis)
  void write_quantized(std::span<const Value> parts, std::uint32_t depth) {
    const TensorBody& integers = tensor_in(parts[0]);
    const std::string_view storage = storage_class(integers.dtype, kQuantizedStorageClasses);
    if (storage.empty()) refuse("a tensor of {} cannot be saved: dequantize it", to_string(integers.dtype));
    call("torch._utils", "_rebuild_qtensor", [&] {
      write_view(integers, storage);
      put(out(), Op::mark);
      write_global("torch", parts.size() == 3 ? "per_tensor_affine" : "per_channel_affine");
      write_items(parts.subspan(1), depth);
      put(out(), Op::tuple, Op::newfalse);
      write_no_hooks();
    });
  }

  static constexpr std::uint64_t kValuesPerCheck = 4096;

  std::unordered_map<const void*, Written> written_;
  Ties ties_;
  std::map<std::pair<std::size_t, std::uint8_t>, const TensorBody*> first_tied_;
  std::uint64_t repeated_ = 0;
  std::uint64_t count_ = 0;
  std::vector<Value::Entry> types_;
  const Value* current_ = nullptr;
};

// How Python would reach `wanted` from `from`, such as "['model'][3]".
std::optional<std::string> path_to(const Value* wanted, const Value& from, std::set<const void*>& seen) {
  if (wanted == &from) return "";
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

}  // namespace

Index write_index(const Value& value) {
  Index index;
  IndexWriter writer(index.pickle);
  try {
    writer.dump(value);
  } catch (const SerializationError& error) {
    std::set<const void*> seen;
    refuse("at obj{}: {}", path_to(writer.current(), value, seen).value_or("").substr(0, 500), error.what());
  }
  index.tensors = writer.tensors();
  if (const Value types = writer.take_types(); !types.entries().empty()) IndexWriter(index.types).dump(types);
  return index;
}

}  // namespace tensorcall::serde::file
