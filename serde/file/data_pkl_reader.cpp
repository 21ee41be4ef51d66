#include "serde/file/data_pkl_reader.h"

#include <algorithm>
#include <unordered_map>

#include <tensorcall/convert.h>

#include "serde/file/annotation.h"
#include "serde/file/numpy.h"
#include "serde/file/rebuild.h"
#include "serde/file/system.h"
#include "serde/pickle/reader.h"
#include "serde/torch/names.h"
#include "serde/torch/symbols.h"

namespace tensorcall::serde::file {
namespace {

using Access = detail::ValueAccess;
using detail::Tag;
using Kind = Value::Kind;
using Name = Symbol::Name;

struct Global {
  std::string_view module;
  std::string_view name;
  Name symbol;
};

// Besides those that messages have.
constexpr Global kGlobals[] = {
    {"collections", "Counter", Name::counter},
    {"torch", "Size", Name::size},
    {"torch", "device", Name::device},
    {"torch", "Tensor", Name::tensor_class},
    {"torch", "per_tensor_affine", Name::qscheme},
    {"torch", "per_channel_affine", Name::qscheme},
    {"torch", "per_channel_affine_float_qparams", Name::qscheme},
    {"torch._utils", "_rebuild_tensor", Name::rebuild_tensor},
    {"torch._utils", "_rebuild_qtensor", Name::rebuild_qtensor},
    {"torch._utils", "_rebuild_parameter", Name::rebuild_parameter},
    {"torch._utils", "_rebuild_parameter_with_state", Name::rebuild_parameter},
    {"torch._utils", "_rebuild_sparse_tensor", Name::rebuild_sparse_tensor},
    {"torch._utils", "_rebuild_device_tensor_from_cpu_tensor", Name::rebuild_device_tensor},
    {"torch._tensor", "_rebuild_from_type_v2", Name::rebuild_from_type},
    {"torch._tensor", "_rebuild_from_type", Name::rebuild_from_type},
    {"torch.serialization", "_get_layout", Name::get_layout},
    {"numpy", "dtype", Name::numpy_dtype},
    {"numpy", "ndarray", Name::ndarray_class},
    {"numpy._core.multiarray", "scalar", Name::numpy_scalar},
    {"numpy._core.multiarray", "_reconstruct", Name::numpy_reconstruct},
    {"numpy._core.numeric", "_frombuffer", Name::numpy_frombuffer},
    // Before NumPy 2.
    {"numpy.core.multiarray", "scalar", Name::numpy_scalar},
    {"numpy.core.multiarray", "_reconstruct", Name::numpy_reconstruct},
    {"numpy.core.numeric", "_frombuffer", Name::numpy_frombuffer},
};

void expect(bool as_python_writes_it) {
  if (!as_python_writes_it) refuse("it calls a type with arguments that plain data does not need");
}

// Python makes a new list for each set. One that was shared would be copied again for a few bytes of input.
bool is_shared(const Slot& slot) {
  return slot.value.kind() >= Kind::list && Access::container(slot.value).aliased;
}

// Attributes nest as containers do, and the stack bounds the depth of only what it builds itself.
Slot holding(Slot holder, std::span<const Slot> contents) {
  for (const Slot& each : contents) holder.depth = std::max<std::uint16_t>(holder.depth, each.depth + 1);
  check_limit(holder.depth, kMaxDepth, "max_depth");
  return holder;
}

// Its memory is what tells one bytearray from an equal one, and two may be made of the same bytes.
Value with_own_memory(Value bytearray) {
  Buffer memory = Access::buffer(std::move(bytearray));
  const bool is_own = memory.storage() != nullptr && memory.storage()->unique();
  return Value::bytearray(Bytes(is_own ? std::move(memory) : Buffer::copy_of(memory.bytes())));
}

Shape axes_in_order(std::size_t count, bool fortran) {
  Shape axes;
  for (std::size_t i = 0; i != count; ++i)
    axes.push_back(static_cast<std::int64_t>(fortran ? count - 1 - i : i));
  return axes;
}

// (bytes, dtype, shape, order). Order "K" has the shape as it lies in memory, and then how to transpose it.
Value from_buffer(std::span<Slot> arguments) {
  expect(arguments.size() == 4 || arguments.size() == 5);
  const Shape stored = dims_of(arguments[2].data());
  Shape shape = stored;
  Shape axes = axes_in_order(shape.size(), arguments[3].data().text() == "F");
  if (arguments[3].value.text() == "K") {
    expect(arguments.size() == 5);
    const Shape order = dims_of(arguments[4].data());
    expect(std::ranges::is_permutation(order, axes));
    for (std::size_t i = 0; i != order.size(); ++i) {
      shape[i] = stored[order[i]];
      axes[order[i]] = static_cast<std::int64_t>(i);
    }
  }
  return numpy::array(arguments[1].data(), shape, axes, arguments[0].data().bytes());
}

// (type) or (type, index)
Value device(std::span<Slot> arguments) {
  expect(arguments.size() == 1 || arguments.size() == 2);
  std::string name(arguments[0].data().text());
  if (arguments.size() == 2) name += fmt::format(":{}", arguments[1].data().as<std::int32_t>());
  return Access::tagged(Tag::torch_device, {name});
}

Slot layout(std::string_view name) {
  for (const std::string_view known :
       {"sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"}) {
    if (name == fmt::format("torch.{}", known)) return Slot({Name::layout}, known);
  }
  refuse("it holds the layout {}, but only plain data and tensors are accepted", printable(name));
}

// Turns an equivalent back into what was saved. It leaves one that a later release describes as it is.
Value original(Value equivalent, std::span<const Value> type) {
  const std::string_view name = type.empty() ? "" : type[0].text();
  if (name == "ndarray" && type.size() == 1) return with_traits(equivalent, detail::kTorch, detail::kNumpy);
  if (name == "jax" && type.size() == 1) return with_traits(equivalent, detail::kTorch, detail::kJax);
  if (name == "ndarray" && type.size() == 3)
    return numpy::opaque_array(type[1], dims_of(type[2]), equivalent);
  if (name == "scalar" && type.size() == 3) return numpy::scalar(type[1], type[2].bytes());
  if (name == "frozenset" && equivalent.kind() == Kind::set)
    return Value::frozenset(detail::take_items(equivalent));
  return equivalent;
}

class FileDataPklReader final : public PickleReader {
 public:
  FileDataPklReader(ByteSpan stream, const Limits& limits, ArchiveReader& archive,
                    std::span<const Value::Entry> types)
      : PickleReader(stream, limits), archive_(archive) {
    for (const auto& [key, type] : types) types_[key.as<std::uint32_t>()] = type.items();
  }

  Loaded read() { return {load(), rebuilder_.shared_records()}; }

 private:
  Symbol find_global(std::string_view module, std::string_view name) override {
    for (const Global& global : kGlobals) {
      if (module == global.module && name == global.name) return {global.symbol};
    }
    for (const auto& [dtype, storage] : kQuantizedStorageClasses) {
      if (module == "torch" && name == storage) return {Name::storage_class, dtype};
    }
    // A message's tags would let a file pass any tuple off as one of them.
    const Symbol symbol = find_torch(module, name);
    return symbol.name == Name::tagged ? Symbol() : symbol;
  }

  Slot load_symbol(Symbol symbol) override {
    if (symbol.name != Name::dtype) return Slot(symbol);
    return Slot(Access::tagged(Tag::torch_dtype, {to_string(symbol.dtype)}));
  }

  // Wherever the storage was, it loads on the CPU.
  Slot load_persistent_tuple(std::span<Slot> id) override {
    const StorageId named = read_storage_id(id);
    const std::size_t size = detail::byte_size({&named.count, 1}, named.dtype);
    return Slot({Name::storage, named.dtype}, Bytes(archive_.storage(named.key, size)));
  }

  Slot call(Symbol function, std::span<Slot> arguments) override {
    check_interruption();
    if (Rebuilder::knows(function)) {
      Slot tensor(rebuilder_.call(function, arguments));
      return annotation_of(tensor.value).attributes.is_none() ? tensor
                                                              : holding(std::move(tensor), arguments);
    }
    if (function.name == Name::set || function.name == Name::frozenset || function.name == Name::size)
      expect(std::ranges::none_of(arguments, is_shared));
    switch (function.name) {
      case Name::get_layout:
        expect(arguments.size() == 1);
        return layout(arguments[0].data().text());
      case Name::size: {
        expect(arguments.size() == 1);
        std::vector<Value> extents;
        for (const Value& each : arguments[0].data().items()) extents.emplace_back(each.as<std::int64_t>());
        return Slot(Access::tagged(Tag::torch_size, std::move(extents)));
      }
      case Name::device:
        return Slot(device(arguments));
      case Name::counter:
        expect(arguments.size() == 1 && arguments[0].data().kind() == Kind::dict);
        return Slot(Access::tagged(Tag::counter, {arguments[0].value}));
      case Name::numpy_dtype:  // (code, align, copy), and BUILD does the rest
        expect(arguments.size() == 3);
        numpy::check_code(arguments[0].data().text());
        return Slot(Value(arguments[0].value));
      case Name::numpy_scalar:
        expect(arguments.size() == 2);
        return Slot(numpy::scalar(arguments[0].data(), arguments[1].data().bytes()));
      case Name::numpy_frombuffer:
        return Slot(from_buffer(arguments));
      case Name::numpy_reconstruct:  // BUILD does it all
        expect(arguments.size() == 3 && arguments[0].symbol.name == Name::ndarray_class);
        return Slot(Symbol{Name::blank_ndarray});
      case Name::bytearray:
        return Slot(with_own_memory(call_builtin(function, arguments)));
      default:
        return Slot(call_builtin(function, arguments));
    }
  }

  std::optional<Slot> hold(std::span<Slot> items) override {
    if (std::ranges::all_of(items, [](const Slot& item) { return item.symbol.name == Name::none; }))
      return std::nullopt;
    return holding(rebuilder_.hold(items), items);
  }

  std::optional<Value> build(Slot& object, Slot& state) override {
    if (object.symbol.name == Name::blank_ndarray) {  // (version, shape, dtype, is_fortran, bytes)
      const auto items = state.data().items();
      expect(items.size() == 5);
      const Shape shape = dims_of(items[1]);
      return numpy::array(items[2], shape, axes_in_order(shape.size(), items[3].as<bool>()),
                          items[4].bytes());
    }
    if (object.data().kind() == Kind::text) return numpy::build_dtype(object.value.text(), state.data());
    return std::nullopt;
  }

  void restore(std::uint32_t key, Slot& slot) override {
    if (const auto type = types_.find(key); type != types_.end())
      slot.value = original(std::move(slot.data()), type->second);
  }

  ArchiveReader& archive_;
  Rebuilder rebuilder_;
  std::unordered_map<std::uint32_t, std::span<const Value>> types_;
};

Loaded read_pickle(const Buffer& pickle, ArchiveReader& archive, std::span<const Value::Entry> types) {
  const std::uint64_t most = kMostRepeated + kFreeRepeats * pickle.size();
  const Limits limits{.max_metadata_bytes = most, .max_values = most, .max_depth = kMaxDepth};
  return FileDataPklReader(pickle.bytes(), limits, archive, types).read();
}

}  // namespace

Loaded read_data_pkl(ArchiveReader& archive) {
  const std::optional<Buffer> record = archive.metadata(".tensorcall/types");
  const Value types = record ? read_pickle(*record, archive, {}).value : Value::dict({});
  return read_pickle(*archive.metadata("data.pkl"), archive, types.entries());
}

}  // namespace tensorcall::serde::file
