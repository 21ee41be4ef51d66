// Reads pickles of plain data, protocols 2 to 5, as CPython writes them. It builds Values and runs nothing.
// How tensors are found is up to the subclass.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include <tensorcall/limits.h>
#include <tensorcall/value.h>

#include "serde/bytes/byte_io.h"
#include "serde/pickle/builtins.h"
#include "serde/pickle/stack.h"

namespace tensorcall::serde {

class PickleReader {
 public:
  // These read the whole stream, and throw SerializationError.
  Value load();
  // For a stream that holds a tuple: appends its items.
  void load_tuple(detail::Values& items);

 protected:
  // The stream must be in private memory, and within the limit on metadata.
  PickleReader(ByteSpan stream, const Limits& limits) : input_(stream), stack_(limits) {}
  ~PickleReader() = default;

  // Persistent ids that are bytes, and those that are tuples.
  virtual Value load_persistent_bytes(ByteSpan id);
  virtual Slot load_persistent_tuple(std::span<Slot> id);
  virtual Symbol find_global(std::string_view module, std::string_view name) {
    return find_builtin(module, name);
  }
  virtual Slot call(Symbol function, std::span<Slot> arguments) {
    return Slot(call_builtin(function, arguments));
  }
  // May read the arguments and the REDUCE that follow a function, if it knows their form by heart. Otherwise
  // it returns nothing and leaves `input` as it is.
  virtual std::optional<Value> read_call(Symbol /*function*/, Cursor& /*input*/) { return std::nullopt; }

  // Files need four more. This one may turn a global into data.
  virtual Slot load_symbol(Symbol symbol) { return Slot(symbol); }
  // May take a tuple that cannot be a Value, and return what stands for it.
  virtual std::optional<Slot> hold(std::span<Slot> /*items*/) { return std::nullopt; }
  // May return what BUILD makes of an object other than an OrderedDict.
  virtual std::optional<Value> build(Slot& /*object*/, Slot& /*state*/) { return std::nullopt; }
  // May change what LONG_BINPUT is about to remember.
  virtual void restore(std::uint32_t /*key*/, Slot& /*slot*/) {}

  void expect_tensors(std::size_t count) noexcept { stack_.expect_tensors(count); }
  const Slot* memoized(std::uint64_t key) const noexcept { return stack_.peek(key); }

 private:
  // Runs up to STOP, and returns how many slots are left: the root, or with `spread` the root tuple's items.
  std::size_t run(bool spread);
  inline void execute(Op op);
  // Returns true if the stream ends with this tuple and it was left spread on the stack.
  bool close_tuple(std::size_t size, bool spread);
  bool read_memo_key();
  void skip_frames();

  template <class Length>
  ByteSpan read_counted() {
    return input_.take(input_.read<Length>());
  }
  std::string_view read_line();
  void push_digits(ByteSpan digits);
  void push_text(ByteSpan text);
  void push_bytes(ByteSpan bytes);
  void push_persistent(ByteSpan id);
  void push_bytearray(ByteSpan bytes);
  void fetch(std::uint8_t key);
  void load_build();
  void load_persistent();
  void load_global();
  void load_stack_global();
  Slot require_global(std::string_view module, std::string_view name);

  Cursor input_;
  PickleStack stack_;
};

}  // namespace tensorcall::serde
