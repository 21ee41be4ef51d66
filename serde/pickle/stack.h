// The stack and memo of the pickle reader, and the limits on them.
//
// A pickle fills a container after creating it, and may refer to anything again through the memo. A container
// that has been referred to cannot be filled any further. Only a cycle needs that, so this one rule keeps
// cycles out and makes every value's depth and expanded size known without walking it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <tensorcall/detail/small_vector.h>
#include <tensorcall/detail/value_access.h>
#include <tensorcall/dtype.h>
#include <tensorcall/limits.h>
#include <tensorcall/value.h>

#include "serde/bytes/byte_io.h"
#include "serde/pickle/opcodes.h"

namespace tensorcall::serde {

// What a pickle handles that is not data. These are only ever called, or passed as arguments.
struct Symbol {
  enum class Name : std::uint8_t {
    none,
    codecs_encode,
    bytes,
    bytearray,
    complex,
    set,
    frozenset,
    ordered_dict,
    tagged,
    rebuild_tensor_v2,
    rebuild_tensor_v3,
    dtype,
    storage_class,
    storage,

    // Only files have these.
    rebuild_tensor,
    rebuild_qtensor,
    rebuild_parameter,
    rebuild_sparse_tensor,
    rebuild_device_tensor,
    rebuild_from_type,
    tensor_class,
    qscheme,
    get_layout,
    layout,
    size,
    device,
    counter,
    numpy_dtype,
    numpy_scalar,
    numpy_frombuffer,
    numpy_reconstruct,
    ndarray_class,
    blank_ndarray,
    arguments,
  };

  Name name = Name::none;
  // For a dtype, a storage and its class.
  DType dtype = DType::uint8;
  detail::Tag tag = detail::Tag::none;
};

struct Slot {
  static constexpr std::uint32_t kNoMemo = ~std::uint32_t{0};

  Slot() = default;
  explicit Slot(Value&& data, std::uint64_t string_bytes = 0) noexcept
      : value(std::move(data)), bytes(string_bytes) {}
  explicit Slot(Symbol name, Value&& data = {}) noexcept : value(std::move(data)), symbol(name) {}

  // Throws SerializationError for a symbol.
  Value& data() {
    if (symbol.name != Symbol::Name::none)
      refuse(
          "the pickle uses a class, a function or a storage as a value, or a torch.qscheme or torch.layout");
    return value;
  }

  Value value;
  // The values and the bytes of strings in it, with every reference expanded.
  std::uint64_t values = 1;
  std::uint64_t bytes = 0;
  std::uint32_t memo = kNoMemo;
  std::uint16_t depth = 0;
  Symbol symbol;
};

// Every method throws SerializationError if the stream misuses the stack or exceeds a limit.
class PickleStack {
 public:
  explicit PickleStack(const Limits& limits) noexcept : limits_(limits) {}

  // A hint, which the input must have paid for.
  void expect_tensors(std::size_t count) noexcept { expected_tensors_ = count; }

  // The arguments are those of a Slot.
  template <class... Args>
  Slot& push(Args&&... args) {
    check_limit(++values_, limits_.max_values, "max_values");
    return slots_.emplace_back(std::forward<Args>(args)...);
  }
  void push_string(Value&& string, std::uint64_t size) {
    check_limit(bytes_ += size, limits_.max_metadata_bytes, "max_metadata_bytes");
    push(std::move(string), size);
  }
  void push_container(Value&& empty) { check_depth(push(std::move(empty)).depth = 1); }

  void push_mark();
  // Returns how many slots lay above the mark.
  std::size_t pop_mark();

  // The topmost slots, which must all lie above the last mark.
  std::span<Slot> top(std::size_t count) {
    if (count > slots_.size() - floor()) refuse("the pickle takes more from its stack than it has put there");
    return {slots_.end() - count, count};
  }
  void pop(std::size_t count) { slots_.resize(slots_.size() - count); }
  // Whether the stack holds that many slots and no mark.
  bool holds_only(std::size_t count) const noexcept { return slots_.size() == count && marks_.empty(); }

  // Replaces the top `count` slots with a tuple or frozenset of them.
  void collect(std::size_t count, Value::Kind kind);
  // These move the top `count` slots into the container below them.
  void append(std::size_t count, Value::Kind kind);
  void set_items(std::size_t count);
  // Makes the dict on top the attributes of the OrderedDict below it.
  void set_attributes();
  // Replaces a function and its arguments, the top `count` slots, with the result.
  void replace(std::size_t count, Slot&& result);
  // Replaces an object and its state, the top two slots, with the result. The memo follows.
  void rebuild(Value&& result);

  // Numbers the next memo entry, as MEMOIZE does.
  std::uint64_t next_key() const noexcept { return next_key_; }
  // Keys must ascend, as they do from any real pickler. The memo then stays sorted, and is as small as the
  // number of its entries however large the keys are.
  void use_key(std::uint64_t key);
  // Remembers the top slot under the key that was used last.
  void memoize();
  void fetch(std::uint64_t key);
  // Looks at an entry without fetching it. Finds only keys that have no gap before them.
  const Slot* peek(std::uint64_t key) const noexcept {
    return key < memo_.size() && memo_[key].key == key ? &memo_[key].slot : nullptr;
  }

 private:
  struct Memo {
    std::uint64_t key;
    Slot slot;
    bool fetched = false;
  };

  std::size_t floor() const noexcept { return marks_.empty() ? 0 : marks_.back(); }
  void check_depth(std::uint32_t depth) const {
    check_limit(depth, std::min(limits_.max_depth, kMaxDepth), "max_depth");
  }
  // Adds the size and depth of `contents` to `container`, which must not have been referred to.
  void grow(Slot& container, std::span<const Slot> contents, std::uint32_t levels = 1);
  template <class T>
  void reserve_if_empty(std::vector<T>& contents, std::size_t count);

  const Limits& limits_;
  std::uint64_t values_ = 0;
  std::uint64_t bytes_ = 0;
  std::uint64_t next_key_ = 0;
  std::size_t expected_tensors_ = 0;
  detail::SmallVector<Slot, 16> slots_;
  detail::SmallVector<std::size_t, 8> marks_;
  std::vector<Memo> memo_;
};

}  // namespace tensorcall::serde
