#include "core/trace/text.h"

#include <bit>
#include <cstdint>

#include <fmt/format.h>

namespace tensorcall::core {
namespace {

bool is_hidden(std::uint32_t code) noexcept {
  const bool is_control = code < 0x20 || (code >= 0x7f && code < 0xa0);
  const bool breaks_or_reorders = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return is_control || breaks_or_reorders || (code >= 0xd800 && code < 0xe000);
}

std::string escape(std::string_view text, std::string_view spared) {
  std::string shown;
  shown.reserve(text.size());
  while (!text.empty()) {
    const auto [code, length] = first_character(text);
    if (length == 0) {
      shown += fmt::format("\\x{:02x}", static_cast<std::uint8_t>(text[0]));
    } else if (!is_hidden(code) || spared.find(text[0]) != std::string_view::npos) {
      shown += text.substr(0, length);
    } else {
      shown += code < 0x80 ? fmt::format("\\x{:02x}", code) : fmt::format("\\u{:04x}", code);
    }
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return shown;
}

}  // namespace

std::string_view start_of(std::string_view text, std::size_t most) noexcept {
  if (text.size() <= most) return text;
  std::size_t end = most;
  while (end != 0 && most - end < 3 && std::countl_one(static_cast<std::uint8_t>(text[end])) == 1) --end;
  return text.substr(0, end);
}

}  // namespace tensorcall::core

namespace tensorcall::detail {

std::string escaped(std::string_view text) { return core::escape(text, "\n\t"); }

std::string escaped_name(std::string_view name, std::size_t most) {
  if (name.size() <= most) return core::escape(name, "");
  return fmt::format("{}... ({} bytes)", core::escape(core::start_of(name, most), ""), name.size());
}

}  // namespace tensorcall::detail
