#include "serde/pickle/reader.h"

#include <bit>

#include "serde/bytes/utf8.h"

namespace tensorcall::serde {

Value PickleReader::load() { return std::move(stack_.top(run(false))[0].data()); }

void PickleReader::load_tuple(detail::Values& items) {
  for (Slot& slot : stack_.top(run(true))) items.emplace_back(std::move(slot.data()));
}

Value PickleReader::load_persistent_bytes(ByteSpan /*id*/) {
  refuse("the pickle has an unknown persistent id");
}
Slot PickleReader::load_persistent_tuple(std::span<Slot> /*id*/) {
  refuse("the pickle has an unknown persistent id");
}

std::size_t PickleReader::run(bool spread) {
  if (!input_.skip(Op::proto)) refuse("the body is not a pickle of protocol 2 or later");
  const auto protocol = input_.read<std::uint8_t>();
  if (protocol < 2 || protocol > 5) refuse("the pickle has protocol {}; 2 to 5 are understood", protocol);

  for (;;) {
    std::size_t size = 0;
    switch (const auto op = input_.read<Op>()) {
      case Op::empty_tuple:
        break;
      case Op::tuple1:
      case Op::tuple2:
      case Op::tuple3:
        size = static_cast<std::size_t>(op) - static_cast<std::size_t>(Op::tuple1) + 1;
        break;
      case Op::tuple:
        size = stack_.pop_mark();
        break;
      case Op::stop:
        if (spread) refuse("the pickle does not hold one tuple of the message's values");
        if (!stack_.holds_only(1) || !input_.at_end()) refuse("the pickle does not end after one value");
        return 1;
      default:
        execute(op);
        continue;
    }
    if (close_tuple(size, spread)) return size;
  }
}

// Most tuples only carry the arguments of the next opcode. Those are used where they lie on the stack, which
// saves building them and means that no Value ever has to hold a class or a function.
bool PickleReader::close_tuple(std::size_t size, bool spread) {
  skip_frames();
  const bool has_key = read_memo_key();
  skip_frames();
  if (input_.skip(Op::reduce)) {
    const std::span<Slot> slots = stack_.top(size + 1);
    stack_.replace(size + 1, call(slots[0].symbol, slots.subspan(1)));
  } else if (input_.skip(Op::binpersid)) {
    Slot loaded = load_persistent_tuple(stack_.top(size));
    stack_.pop(size);
    stack_.push(std::move(loaded));
  } else if (spread && input_.remaining() == 1 && stack_.holds_only(size) && input_.skip(Op::stop)) {
    return true;
  } else {
    if (std::optional<Slot> held = hold(stack_.top(size))) {
      stack_.pop(size);
      stack_.push(std::move(*held));
    } else {
      stack_.collect(size, Value::Kind::tuple);
    }
    if (has_key) stack_.memoize();
  }
  return false;
}

bool PickleReader::read_memo_key() {
  if (input_.skip(Op::memoize)) {
    stack_.use_key(stack_.next_key());
  } else if (input_.skip(Op::binput)) {
    stack_.use_key(input_.read<std::uint8_t>());
  } else if (input_.skip(Op::long_binput)) {
    stack_.use_key(input_.read<std::uint32_t>());
  } else {
    return false;
  }
  return true;
}

// Frames only tell a streaming reader how much to fetch.
void PickleReader::skip_frames() {
  while (input_.skip(Op::frame)) input_.need(input_.read<std::uint64_t>());
}

[[gnu::always_inline]] inline void PickleReader::execute(Op op) {
  const auto push = [this](Value&& value) { stack_.push(std::move(value)); };
  const auto memoize = [this](std::uint64_t key) {
    stack_.use_key(key);
    stack_.memoize();
  };
  // clang-format off
  switch (op) {
    case Op::frame: return input_.need(input_.read<std::uint64_t>());
    case Op::mark: return stack_.push_mark();

    case Op::none: return push({});
    case Op::newtrue: return push(true);
    case Op::newfalse: return push(false);
    case Op::binint1: return push(input_.read<std::uint8_t>());
    case Op::binint2: return push(input_.read<std::uint16_t>());
    case Op::binint: return push(input_.read<std::int32_t>());
    case Op::long1: return push_digits(read_counted<std::uint8_t>());
    case Op::long4: return push_digits(read_counted<std::uint32_t>());
    case Op::binfloat: return push(std::bit_cast<double>(__builtin_bswap64(input_.read<std::uint64_t>())));
    case Op::short_binunicode: return push_text(read_counted<std::uint8_t>());
    case Op::binunicode: return push_text(read_counted<std::uint32_t>());
    case Op::binunicode8: return push_text(read_counted<std::uint64_t>());
    case Op::short_binbytes: return push_bytes(read_counted<std::uint8_t>());
    case Op::binbytes: return push_bytes(read_counted<std::uint32_t>());
    case Op::binbytes8: return push_bytes(read_counted<std::uint64_t>());
    case Op::bytearray8: return push_bytearray(read_counted<std::uint64_t>());

    case Op::empty_list: return stack_.push_container(Value::list({}));
    case Op::append: return stack_.append(1, Value::Kind::list);
    case Op::appends: return stack_.append(stack_.pop_mark(), Value::Kind::list);
    case Op::empty_set: return stack_.push_container(Value::set({}));
    case Op::additems: return stack_.append(stack_.pop_mark(), Value::Kind::set);
    case Op::frozenset: return stack_.collect(stack_.pop_mark(), Value::Kind::frozenset);
    case Op::empty_dict: return stack_.push_container(Value::dict({}));
    case Op::setitem: return stack_.set_items(2);
    case Op::setitems: return stack_.set_items(stack_.pop_mark());
    case Op::build: return load_build();

    case Op::memoize: return memoize(stack_.next_key());
    case Op::binput: return memoize(input_.read<std::uint8_t>());
    case Op::long_binput: {
      const auto key = input_.read<std::uint32_t>();
      restore(key, stack_.top(1)[0]);
      return memoize(key);
    }
    case Op::binget: return fetch(input_.read<std::uint8_t>());
    case Op::long_binget: return stack_.fetch(input_.read<std::uint32_t>());

    case Op::global: return load_global();
    case Op::stack_global: return load_stack_global();
    case Op::binpersid: return load_persistent();
    default: refuse("the pickle uses opcode {:#04x}, which plain data does not need", static_cast<int>(op));
  }
  // clang-format on
}

void PickleReader::push_digits(ByteSpan digits) {
  stack_.push_string(Value::big_integer(digits), digits.size());
}

void PickleReader::push_text(ByteSpan text) {
  if (!is_utf8(text)) refuse("the pickle holds text that is not valid UTF-8");
  stack_.push_string(chars_of(text), text.size());
}

void PickleReader::push_bytes(ByteSpan bytes) {
  // A persistent id is parsed where it lies.
  if (input_.skip(Op::binpersid)) {
    push_persistent(bytes);
  } else {
    stack_.push_string(Bytes(bytes), bytes.size());
  }
}

// Python copies a byte string for each reference to it, and C++ a conjugate view. So both count as strings.
void PickleReader::push_persistent(ByteSpan id) {
  using Access = detail::ValueAccess;
  Value value = load_persistent_bytes(id);
  std::size_t copied = 0;
  if (value.kind() < Value::Kind::tensor) {
    copied = Access::bytes(value).size();
  } else if (value.kind() == Value::Kind::tensor &&
             (Access::tensor(value).traits & detail::kConjugate) != 0) {
    copied = Access::tensor(value).nbytes;
  }
  stack_.push_string(std::move(value), copied);
}

void PickleReader::push_bytearray(ByteSpan bytes) {
  stack_.push_string(Value::bytearray(Bytes(bytes)), bytes.size());
}

void PickleReader::fetch(std::uint8_t key) {
  const Slot* slot = memoized(key);
  if (slot != nullptr && slot->symbol.name != Symbol::Name::none) {
    if (std::optional<Value> result = read_call(slot->symbol, input_)) {
      stack_.push(std::move(*result));
      return;
    }
  }
  stack_.fetch(key);
}

void PickleReader::load_build() {
  const std::span<Slot> slots = stack_.top(2);
  if (std::optional<Value> built = build(slots[0], slots[1])) return stack_.rebuild(std::move(*built));
  stack_.set_attributes();
}

void PickleReader::load_persistent() {
  const Value id = std::move(stack_.top(1)[0].data());
  if (id.kind() != Value::Kind::bytes) refuse("the pickle has an unknown persistent id");
  stack_.pop(1);
  push_persistent(id.bytes());
}

std::string_view PickleReader::read_line() {
  const std::size_t length = chars_of(input_.rest()).find('\n');
  if (length == std::string_view::npos) refuse("the pickle ends inside a name");
  return chars_of(input_.take(length + 1).first(length));
}

void PickleReader::load_global() {
  const std::string_view module = read_line();
  stack_.push(require_global(module, read_line()));
}

void PickleReader::load_stack_global() {
  const std::span<Slot> names = stack_.top(2);
  Slot global = require_global(names[0].data().text(), names[1].data().text());
  stack_.pop(2);
  stack_.push(std::move(global));
}

Slot PickleReader::require_global(std::string_view module, std::string_view name) {
  const Symbol symbol = find_global(module, name);
  if (symbol.name == Symbol::Name::none) {
    refuse("the pickle names {}.{}, but only plain data and tensors are accepted", printable(module),
           printable(name));
  }
  return load_symbol(symbol);
}

}  // namespace tensorcall::serde
