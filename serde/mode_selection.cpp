#include "serde/mode_selection.h"

#include <algorithm>

#include <tensorcall/detail/value_access.h>
#include <tensorcall/limits.h>

#include "serde/bytes/byte_io.h"
#include "serde/pickle/opcodes.h"
#include "serde/torch/names.h"

namespace tensorcall::serde {
namespace {

bool torch_loads(std::span<const Value::Entry> entries, std::uint32_t depth, std::uint64_t& values_left);

// Whether torch.load(weights_only=True) reads the value as PickleWriter writes it. That repeats a shared
// container each time, so one Python object would become several, and a few Values any number.
bool torch_loads(const Value& value, std::uint32_t depth, std::uint64_t& values_left) {
  if (depth > kMaxDepth || values_left == 0) return false;
  --values_left;
  if (value.kind() >= Value::Kind::list && detail::ValueAccess::container(value).aliased) return false;
  switch (value.kind()) {
    case Value::Kind::none:
    case Value::Kind::boolean:
    case Value::Kind::integer:
    case Value::Kind::real:
    case Value::Kind::text:
      return true;
    case Value::Kind::list:
    case Value::Kind::tuple:
      return detail::ValueAccess::tag(value) == detail::Tag::none &&
             std::all_of(value.items().begin(), value.items().end(),
                         [&](const Value& item) { return torch_loads(item, depth + 1, values_left); });
    case Value::Kind::dict:
    case Value::Kind::ordered_dict:
      return torch_loads(value.entries(), depth + 1, values_left) &&
             torch_loads(value.attributes(), depth + 1, values_left);
    default:
      return false;
  }
}

bool torch_loads(std::span<const Value::Entry> entries, std::uint32_t depth, std::uint64_t& values_left) {
  return std::all_of(entries.begin(), entries.end(), [&](const Value::Entry& entry) {
    return torch_loads(entry.first, depth, values_left) && torch_loads(entry.second, depth, values_left);
  });
}

struct ZipFit {
  // Why a tensor zip cannot hold the value, or null.
  const char* obstacle = nullptr;
  // Pickle would copy less: it can send a view with gaps from where it lies, and let memory be given or
  // shared.
  bool costly = false;
  bool empty = true;
  // Those that all the tensors have.
  std::uint8_t traits = 0;

  bool add(const Value& value) {
    if (value.kind() != Value::Kind::tensor)
      return reject("the container holds something other than a tensor");
    const detail::TensorBody& tensor = detail::ValueAccess::tensor(value);
    if (!tensor.buffer.device().is_cpu()) return reject("a tensor is not on the CPU");
    if (is_quantized(tensor.dtype)) return reject("torch.load cannot read a quantized dtype without a scale");
    if ((tensor.traits & ~detail::kTorch) != 0 || (!empty && tensor.traits != traits))
      return reject("the archive would lose a tensor's kind or flags, such as NumPy or requires_grad");
    traits = tensor.traits;
    const detail::Storage* storage = tensor.buffer.storage();
    costly |= tensor.layout == detail::Layout::scattered || (storage != nullptr && storage->offered()) ||
              tensor.buffer.is_shared();
    empty = false;
    return true;
  }

  bool reject(const char* reason) {
    obstacle = reason;
    return false;
  }
};

ZipFit zip_fit(const Value& value) {
  ZipFit fit;
  if (value.kind() == Value::Kind::list) {
    for (const Value& item : value.items()) {
      if (!fit.add(item)) break;
    }
  } else if (value.kind() == Value::Kind::dict || value.kind() == Value::Kind::ordered_dict) {
    for (const auto& [key, item] : value.entries()) {
      if (key.kind() != Value::Kind::text) return {"the dict has a key that is not text"};
      if (!fit.add(item)) return fit;
    }
    if (std::uint64_t values_left = Limits().max_values; !torch_loads(value.attributes(), 1, values_left))
      return {"the OrderedDict has attributes that torch.load would refuse, or that share a container"};
  } else {
    return {"the value is neither a list nor a dict"};
  }
  return fit;
}

}  // namespace

bool suits_zip(const Value& value) {
  const ZipFit fit = zip_fit(value);
  return fit.obstacle == nullptr && !fit.costly && !fit.empty;
}

void check_mode(Mode mode, std::span<const Value> values) {
  if (mode == Mode::pickle) return;
  if (mode > Mode::pickle) refuse("the unknown mode {} was forced", static_cast<int>(mode));
  if (mode == Mode::payload_only) {
    if (is_payload(values)) return;
    refuse("payload_only was forced, which holds nothing or one tc::Bytes, but the message has {}",
           values.size() == 1 ? fmt::format("a value of type {}", to_string(values[0].kind()))
                              : fmt::format("{} values", values.size()));
  }
  const char* obstacle = values.size() == 1 ? zip_fit(values[0]).obstacle : "there is not exactly one value";
  if (obstacle != nullptr) {
    refuse("tensor_zip was forced, which holds one flat list or string-keyed dict of CPU tensors, but {}",
           obstacle);
  }
}

}  // namespace tensorcall::serde
