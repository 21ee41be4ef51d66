#include "serde/utf8.h"

#include <algorithm>
#include <bit>

namespace tensorcall::serde {
namespace {

// Returns the length of the sequence that `text` starts with, or 0 if it is invalid.
std::size_t sequence_length(ByteSpan text) noexcept {
  static constexpr std::uint32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
  const auto lead = std::to_integer<std::uint8_t>(text[0]);
  if (lead < 0x80) return 1;
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  std::uint32_t code = lead & (0x7fU >> length);
  for (std::size_t i = 1; i != length; ++i) {
    const auto next = std::to_integer<std::uint32_t>(text[i]);
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  return code >= kSmallest[length] && code <= 0x10ffff ? length : 0;
}

bool is_ascii_word(const std::byte* bytes) noexcept {
  std::uint64_t word = 0;
  std::memcpy(&word, bytes, sizeof word);
  return (word & 0x8080808080808080) == 0;
}

}  // namespace

bool is_utf8(ByteSpan text) noexcept {
  constexpr std::size_t kWord = sizeof(std::uint64_t);
  for (std::size_t at = 0; at != text.size();) {
    // The last word overlaps the one before it.
    const std::size_t word_end = std::min(at + kWord, text.size());
    if (word_end >= kWord && is_ascii_word(&text[word_end - kWord])) {
      at = word_end;
    } else if (const std::size_t length = sequence_length(text.subspan(at))) {
      at += length;
    } else {
      return false;
    }
  }
  return true;
}

bool is_readable(std::string_view text) noexcept {
  const auto is_surrogate = [](unsigned char lead, unsigned char next) {
    return lead == 0xed && next >= 0xa0;
  };
  return is_utf8(std::as_bytes(std::span(text))) &&
         std::ranges::adjacent_find(text, is_surrogate) == text.end();
}

std::string readable(std::string text) {
  if (is_readable(text)) return text;
  for (char& byte : text) byte = static_cast<unsigned char>(byte) > 127 ? '?' : byte;
  return text;
}

}  // namespace tensorcall::serde
