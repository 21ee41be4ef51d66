#include "gateway/values.h"

#include <fmt/format.h>

#include <tensorcall/convert.h>

#include "core/values/tags.h"
#include "serde/bytes/utf8.h"

namespace tensorcall::gateway {
namespace {

[[noreturn]] void refuse_argument(const std::string& reason) {
  throw gateway_error(ErrorKind::BAD_REQUEST, reason);
}

DType dtype_named(const std::string& name) {
  for (std::size_t i = 0; i != detail::kDTypeCount; ++i) {
    if (to_string(static_cast<DType>(i)) == name) return static_cast<DType>(i);
  }
  refuse_argument(
      fmt::format("a tensor's dtype is '{:.40}', but must be PyTorch's name for one, such as float32", name));
}

Tensor tensor_from_idl(const idl::Tensor& tensor) {
  const DType dtype = dtype_named(tensor.dtype);
  try {
    const std::size_t size = detail::byte_size(tensor.shape, dtype);
    if (size == tensor.data.size()) return Tensor::view(tensor.data.data(), dtype, tensor.shape);
    refuse_argument(fmt::format("a tensor has {} bytes of data, and its dtype and shape need {}",
                                tensor.data.size(), size));
  } catch (const UsageError& error) {
    refuse_argument(error.what());
  }
}

Value read_value(const idl::Value& value, int depth) {
  const auto& has = value.__isset;
  if (has.none + has.flag + has.integer + has.real + has.text + has.data + has.tensor + has.items +
          has.entries !=
      1)
    refuse_argument("a Value must have exactly one of its fields set");
  if (has.flag) return value.flag;
  if (has.integer) return value.integer;
  if (has.real) return value.real;
  if (has.text) return value.text;
  if (has.data) return Bytes::view(value.data);
  if (has.tensor) return tensor_from_idl(value.tensor);
  if (has.none) return {};
  if (depth == kDeepestValue)
    refuse_argument(fmt::format("values are nested more than {} deep", kDeepestValue));
  std::vector<Value> items;
  std::vector<Value::Entry> entries;
  for (const idl::Value& item : value.items) items.push_back(read_value(item, depth + 1));
  for (const auto& [key, item] : value.entries) entries.emplace_back(key, read_value(item, depth + 1));
  return has.items ? Value::list(std::move(items)) : Value::dict(std::move(entries));
}

// A value that is referred to twice is written twice, so the limits are checked as it grows.
class ResultWriter {
 public:
  explicit ResultWriter(std::uint64_t most_bytes) noexcept : most_bytes_(most_bytes) {}

  void write(const Value& value, idl::Value& out, int depth) {
    using enum Value::Kind;
    switch (value.kind()) {
      case none:
        return out.__set_none(true);
      case boolean:
        return out.__set_flag(value.as<bool>());
      case integer:
        return out.__set_integer(value.as<std::int64_t>());
      case real:
        return out.__set_real(value.as<double>());
      case text:
        out.__isset.text = true;
        return copy(checked_text(value), out.text);
      case bytes:
      case bytearray:
        out.__isset.data = true;
        return copy(value.bytes(), out.data);
      case tensor:
        out.__isset.tensor = true;
        return write_tensor(value.as<Tensor>(), out.tensor);
      case list:
      case tuple:
      case set:
      case frozenset:
        return write_items(value, out, depth);
      case dict:
      case ordered_dict:
        return write_entries(value, out, depth);
      case big_integer:
        refuse("has an integer of more than 64 bits");
      default:
        refuse(fmt::format("has a {}, which no Value can hold", to_string(value.kind())));
    }
  }

 private:
  [[noreturn]] static void refuse(const std::string& reason) {
    throw gateway_error(ErrorKind::BAD_RESULT, "the result " + reason, true);
  }

  static std::span<const std::byte> checked_text(const Value& value) {
    if (!serde::is_readable(value.text())) refuse("has text that is not UTF-8: return it as bytes");
    return std::as_bytes(std::span(value.text()));
  }

  void spend(std::size_t size) {
    if ((bytes_ += size) > most_bytes_)
      refuse(fmt::format("is larger than the gateway's max_message_bytes, {}", most_bytes_));
  }

  void copy(std::span<const std::byte> from, std::string& to) {
    spend(from.size());
    to.assign(reinterpret_cast<const char*>(from.data()), from.size());
  }

  void enter(std::size_t count, int depth) {
    if (depth == kDeepestValue) refuse(fmt::format("is nested more than {} deep", kDeepestValue));
    if ((values_ += count) > kMostValues) refuse(fmt::format("has more than {} values", kMostValues));
  }

  void write_tensor(const Tensor& tensor, idl::Tensor& out) {
    if (!tensor.device().is_cpu()) refuse("has a tensor on a GPU: return it on the CPU");
    out.dtype = to_string(tensor.dtype());
    out.shape.assign(tensor.shape().begin(), tensor.shape().end());
    const Tensor dense = tensor.is_contiguous() ? tensor : tensor.clone();
    copy({static_cast<const std::byte*>(dense.data()), dense.nbytes()}, out.data);
  }

  void write_items(const Value& value, idl::Value& out, int depth) {
    using detail::Tag;
    const Tag tag = detail::ValueAccess::tag(value);
    if (tag == Tag::pickled)
      refuse("has an object that only a pickle could hold, such as a named tuple or a subclass of dict");
    // A client has no place for a tensor's attributes.
    if (const auto parts = value.items();
        tag == Tag::standard && parts.size() == 3 &&
        (parts[0] == "torch.Tensor" || parts[0] == "torch.nn.parameter.Parameter")) {
      return write(parts[1], out, depth);
    }
    if (tag != Tag::none && tag != Tag::torch_size)
      refuse(fmt::format("has a value of the kind '{}', which no Value can hold", core::name_of(tag)));
    enter(value.items().size(), depth);
    out.__isset.items = true;
    out.items.reserve(value.items().size());
    for (const Value& item : value.items()) write(item, out.items.emplace_back(), depth + 1);
  }

  void write_entries(const Value& value, idl::Value& out, int depth) {
    enter(value.entries().size(), depth);
    out.__isset.entries = true;
    for (const auto& [key, item] : value.entries()) {
      if (key.kind() != Value::Kind::text)
        refuse(fmt::format("has a dict with a key of type {}, and not str", to_string(key.kind())));
      spend(checked_text(key).size());
      write(item, out.entries[std::string(key.text())] = {}, depth + 1);
    }
  }

  const std::uint64_t most_bytes_;
  std::uint64_t bytes_ = 0;
  std::uint64_t values_ = 0;
};

}  // namespace

idl::GatewayError gateway_error(ErrorKind::type kind, std::string message, bool may_have_run) {
  idl::GatewayError error;
  error.kind = kind;
  error.message = serde::readable(std::move(message));
  error.may_have_run = may_have_run;
  return error;
}

Value from_idl(const idl::Value& value) { return read_value(value, 0); }

void to_idl(const Value& value, std::uint64_t most_bytes, idl::Value& out) {
  ResultWriter(most_bytes).write(value, out, 0);
}

}  // namespace tensorcall::gateway
