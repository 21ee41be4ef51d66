#include <algorithm>
#include <array>
#include <vector>

#include "serde/pickle/reader.h"
#include "serde/torch/dense_tensor.h"
#include "serde/torch/symbols.h"
#include "serde/torch/tensor_zip.h"
#include "serde/zip/memory_reader.h"

namespace tensorcall::serde {
namespace {

using Name = Symbol::Name;

constexpr std::string_view kTensorFolder = ZipReader::kTensorFolder;
// As many as torch.save writes that are not tensors.
constexpr std::size_t kOtherRecords = 6;

bool rebuilds_tensor(Symbol function) noexcept {
  return function.name == Name::rebuild_tensor_v2 || function.name == Name::rebuild_tensor_v3;
}

// These three consume what they match, and return whether all of it did.

template <class... Ops>
bool match(Cursor& input, Ops... ops) {
  return (input.skip(ops) && ...);
}

bool match_integer(Cursor& input, std::int64_t& number) {
  if (input.skip(Op::binint1)) {
    number = input.read<std::uint8_t>();
  } else if (input.skip(Op::binint2)) {
    number = input.read<std::uint16_t>();
  } else if (input.skip(Op::binint)) {
    number = input.read<std::int32_t>();
  } else {
    return false;
  }
  return true;
}

bool match_dims(Cursor& input, Shape& dims) {
  if (input.skip(Op::empty_tuple)) return true;
  const bool marked = input.skip(Op::mark);
  for (std::int64_t each = 0; dims.size() < kMaxRank && match_integer(input, each);) dims.push_back(each);
  if (marked) return input.skip(Op::tuple);
  return !dims.empty() && dims.size() <= 3 &&
         input.skip(static_cast<std::size_t>(Op::tuple1) + dims.size() - 1);
}

class MessageDataPklReader final : public PickleReader {
 public:
  MessageDataPklReader(ByteSpan stream, const Limits& limits, ZipReader& zip, std::uint8_t traits)
      : PickleReader(stream, limits), zip_(zip), traits_(traits) {
    expect_tensors(zip.records().size());
  }

 private:
  Symbol find_global(std::string_view module, std::string_view name) override {
    return find_torch(module, name);
  }

  Slot load_persistent_tuple(std::span<Slot> id) override {
    const StorageId named = read_storage_id(id);
    if (named.location != "cpu") refuse("the archive has a tensor that is not on the CPU");
    return Slot({Name::storage, named.dtype}, Bytes(storage(named.key, named.dtype, named.count)));
  }

  Slot call(Symbol function, std::span<Slot> arguments) override {
    if (!rebuilds_tensor(function)) return Slot(call_builtin(function, arguments));
    return Slot(rebuild(read_dense_arguments(function.name, arguments)));
  }

  // Parses the arguments in one go if they have the form that TorchWriter gives them. That is several times
  // as fast as running some thirty opcodes for each tensor, which is how any other form is read.
  std::optional<Value> read_call(Symbol function, Cursor& stream) override {
    if (!rebuilds_tensor(function)) return std::nullopt;
    const bool untyped = function.name == Name::rebuild_tensor_v3;
    Cursor input = stream;
    const auto next_memo = [&] {
      return input.skip(Op::binget) ? memoized(input.read<std::uint8_t>()) : nullptr;
    };
    const auto match_text = [&](std::string_view text) {
      const Slot* slot = next_memo();
      return slot != nullptr && slot->value.kind() == Value::Kind::text &&
             chars_of(detail::ValueAccess::bytes(slot->value)) == text;
    };
    DenseArguments dense;
    const auto match_symbol = [&](Name name) {
      const Slot* slot = next_memo();
      if (slot == nullptr || slot->symbol.name != name) return false;
      if (name != Name::ordered_dict) dense.dtype = slot->symbol.dtype;
      return true;
    };

    if (!(match(input, Op::mark, Op::mark) && match_text("storage") && match_symbol(Name::storage_class) &&
          match(input, Op::binunicode))) {
      return std::nullopt;
    }
    const DType stored = dense.dtype;
    const std::string_view key = chars_of(input.take(input.read<std::uint32_t>()));
    std::int64_t count = 0;
    if (!(match_text("cpu") && match_integer(input, count) &&
          match(input, Op::tuple, Op::binpersid, Op::binint1, 0) && match_dims(input, dense.shape) &&
          match_dims(input, dense.strides) && match(input, Op::newfalse) &&
          match_symbol(Name::ordered_dict) && match(input, Op::empty_tuple, Op::reduce) &&
          (!untyped || match_symbol(Name::dtype)) && match(input, Op::tuple, Op::reduce))) {
      return std::nullopt;
    }
    stream = input;
    dense.storage = storage(key, stored, count);
    return rebuild(std::move(dense));
  }

  // A message may hold less than a file may.
  Value rebuild(DenseArguments&& dense) const {
    if (dense.traits != 0 || dense.is_negated)
      refuse("the archive has a tensor that requires a gradient, or is a conjugate or negated view");
    // An offset would break the alignment.
    if (dense.offset != 0) refuse("the archive has a tensor that starts in the middle of its record");
    Value tensor = rebuild_dense(std::move(dense), traits_);
    // With a stride of zero, a few bytes could pose as a tensor of any size.
    if (detail::ValueAccess::tensor(tensor).layout == detail::Layout::scattered)
      refuse("the archive has a tensor that is not dense");
    return tensor;
  }

  Buffer storage(std::string_view key, DType dtype, std::int64_t count) {
    const ZipReader::Record& record = find_record(key);
    if (detail::byte_size({&count, 1}, dtype) != record.data.size()) {
      refuse("the archive has a record of {} bytes for {} elements of {}", record.data.size(), count,
             to_string(dtype));
    }
    return record.apart != nullptr ? *record.apart : copy_of(record);
  }

  const ZipReader::Record& find_record(std::string_view key) {
    std::array<char, 64> name;
    const std::size_t size = kTensorFolder.copy(name.data(), name.size()) +
                             key.copy(name.data() + kTensorFolder.size(), name.size() - kTensorFolder.size());
    const auto* record = size < name.size() ? zip_.find({name.data(), size}) : nullptr;
    if (record == nullptr) refuse("the archive lacks the record of one of its tensors");
    return *record;
  }

  // Once for each record, so that tensors that share a record share their memory.
  Buffer copy_of(const ZipReader::Record& record) {
    copies_.resize(zip_.records().size());
    Buffer& copy = copies_[&record - zip_.records().data()];
    if (copy.storage() == nullptr) copy = Buffer::copy_of(record.data);
    return copy;
  }

  ZipReader& zip_;
  const std::uint8_t traits_;
  std::vector<Buffer> copies_;
};

}  // namespace

Value decode_tensor_zip(ByteSpan archive, std::span<const Frame::Part> apart, bool checksums,
                        const Limits& limits) {
  ZipReader zip(archive, limits, kOtherRecords, apart);
  std::uint64_t tensors = 0;
  std::uint8_t traits = 0;
  for (const ZipReader::Record& record : zip.records()) {
    if (record.name.starts_with(kTensorFolder)) ++tensors;
    if (record.name == ".tensorcall/kind" && chars_of(record.data) == "torch") traits = detail::kTorch;
    if (record.name == "byteorder" && chars_of(record.data) != "little")
      refuse("the archive is not little-endian");
  }
  check_limit(tensors, limits.max_tensors, "max_tensors");
  if (checksums) zip.verify_checksums();

  const ZipReader::Record* record = zip.find("data.pkl");
  if (record == nullptr) refuse("the zip archive has no data.pkl");
  check_limit(record->data.size(), limits.max_metadata_bytes, "max_metadata_bytes");
  const Buffer pickle = Buffer::copy_of(record->data);
  return MessageDataPklReader(pickle.bytes(), limits, zip, traits).load();
}

}  // namespace tensorcall::serde
