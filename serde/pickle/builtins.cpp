#include "serde/pickle/builtins.h"

#include <algorithm>
#include <initializer_list>

#include <tensorcall/convert.h>

#include "core/values/tags.h"

namespace tensorcall::serde {
namespace {

using Name = Symbol::Name;

bool are(std::span<Slot> arguments, std::initializer_list<Value::Kind> kinds) {
  return std::equal(arguments.begin(), arguments.end(), kinds.begin(), kinds.end(),
                    [](Slot& argument, Value::Kind kind) { return argument.data().kind() == kind; });
}

// Protocol 2 has no opcode for bytes, and writes each byte as the character of that number.
Bytes encode_latin1(std::string_view text, std::string_view encoding) {
  if (encoding != "latin1" && encoding != "latin-1") refuse("the pickle encodes text as other than Latin-1");
  const Buffer buffer = Buffer::allocate(text.size());
  std::size_t size = 0;
  for (std::size_t i = 0; i != text.size(); ++i) {
    auto code = static_cast<std::uint8_t>(text[i]);
    if (code > 0xc3) refuse("the pickle encodes a character that Latin-1 lacks");
    // The text is valid UTF-8, so a second byte follows.
    if (code >= 0x80) code = static_cast<std::uint8_t>(code << 6 | (text[++i] & 0x3f));
    buffer.data()[size++] = std::byte{code};
  }
  return Bytes(buffer.slice(0, size));
}

}  // namespace

Symbol find_builtin(std::string_view module, std::string_view name) noexcept {
  if (module == "builtins" || module == "__builtin__") {
    if (name == "bytes") return {Name::bytes};
    if (name == "bytearray") return {Name::bytearray};
    if (name == "complex") return {Name::complex};
    if (name == "set") return {Name::set};
    if (name == "frozenset") return {Name::frozenset};
  }
  if (module == "tensorcall") {
    if (const detail::Tag tag = core::find_tag(name); tag != detail::Tag::none)
      return {.name = Name::tagged, .tag = tag};
  }
  if (module == "_codecs" && name == "encode") return {Name::codecs_encode};
  if (module == "collections" && name == "OrderedDict") return {Name::ordered_dict};
  return {};
}

Value call_builtin(Symbol function, std::span<Slot> arguments) {
  using enum Value::Kind;
  const auto latin1 = [&] { return encode_latin1(arguments[0].value.text(), arguments[1].value.text()); };
  switch (function.name) {
    case Name::codecs_encode:
      if (are(arguments, {text, text})) return latin1();
      break;
    case Name::bytes:
      if (arguments.empty()) return Bytes();
      break;
    case Name::bytearray:
      if (arguments.empty()) return Value::bytearray({});
      if (are(arguments, {bytes})) return Value::bytearray(std::move(arguments[0].value).as<Bytes>());
      if (are(arguments, {text, text})) return Value::bytearray(latin1());
      break;
    case Name::complex:
      if (!are(arguments, {real, real})) break;
      return std::complex(arguments[0].value.as<double>(), arguments[1].value.as<double>());
    // Only from a list: set(set(set(...))) would copy the same items again for every few bytes of input.
    case Name::set:
      if (are(arguments, {list})) return Value::set(detail::take_items(arguments[0].value));
      break;
    case Name::frozenset:
      if (are(arguments, {list})) return Value::frozenset(detail::take_items(arguments[0].value));
      break;
    case Name::ordered_dict:
      if (arguments.empty()) return Value::ordered_dict({});
      break;
    case Name::tagged: {
      std::vector<Value> items;
      items.reserve(arguments.size());
      for (Slot& argument : arguments) items.push_back(std::move(argument.data()));
      return detail::ValueAccess::tagged(function.tag, std::move(items));
    }
    default:
      refuse("the pickle calls something that is not a function");
  }
  refuse("the pickle calls a built-in type with arguments that plain data does not need");
}

}  // namespace tensorcall::serde
