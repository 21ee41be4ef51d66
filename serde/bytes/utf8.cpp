#include "serde/bytes/utf8.h"

#include <algorithm>

#include "core/trace/text.h"

namespace tensorcall::serde {
namespace {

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
    } else if (const std::size_t length = core::first_character(chars_of(text.subspan(at))).length) {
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
