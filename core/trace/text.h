// Makes text from users and peers fit for an error message, a log or a terminal. Any thread may call these.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include <tensorcall/detail/escaping.h>

namespace tensorcall::core {

struct Character {
  std::uint32_t code = 0;
  // In bytes. It is 0 for what is not UTF-8.
  std::size_t length = 0;
};

// Of text that is not empty. Lone surrogates count as characters, as they do in Python.
inline Character first_character(std::string_view text) noexcept {
  static constexpr std::uint32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<std::uint8_t>(text[0]);
  if (lead < 0x80) return {lead, 1};
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return {};
  std::uint32_t code = lead & (0x7fU >> length);
  for (std::size_t i = 1; i != length; ++i) {
    const auto next = static_cast<std::uint8_t>(text[i]);
    if ((next & 0xc0) != 0x80) return {};
    code = code << 6 | (next & 0x3fU);
  }
  return code >= kSmallest[length] && code <= 0x10ffff ? Character{code, length} : Character{};
}

// At most so many bytes, without splitting a character.
std::string_view start_of(std::string_view text, std::size_t most) noexcept;

using detail::escaped;
using detail::escaped_name;

}  // namespace tensorcall::core
