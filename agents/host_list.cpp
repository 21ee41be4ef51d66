#include "agents/host_list.h"

#include <algorithm>
#include <cctype>

namespace tensorcall::agents {
namespace {

constexpr std::string_view kDigits = "0123456789";

// Removes the digits at the front, and returns them with their leading zeros.
std::string_view take_number(std::string_view& text) {
  const std::string_view number = text.substr(0, text.find_first_not_of(kDigits));
  text.remove_prefix(number.size());
  return number;
}

bool take(std::string_view& text, char expected) {
  if (!text.starts_with(expected)) return false;
  text.remove_prefix(1);
  return true;
}

// Removes "01-03,7]", and returns "01". Empty if it is malformed.
std::string_view take_ranges(std::string_view& text) {
  std::string_view first;
  do {
    const std::string_view low = take_number(text);
    if (low.empty() || (take(text, '-') && take_number(text).empty())) return {};
    if (first.empty()) first = low;
  } while (take(text, ','));
  return take(text, ']') ? first : std::string_view();
}

bool is_name_character(unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; }

}  // namespace

std::optional<std::string> first_host(std::string_view list) {
  std::string host;
  while (!list.empty() && !list.starts_with(',')) {
    if (take(list, '[')) {
      const std::string_view number = take_ranges(list);
      if (number.empty()) return std::nullopt;
      host += number;
    } else {
      host += list.front();
      list.remove_prefix(1);
    }
  }
  if (host.empty() || !std::all_of(host.begin(), host.end(), is_name_character)) return std::nullopt;
  return host;
}

}  // namespace tensorcall::agents
