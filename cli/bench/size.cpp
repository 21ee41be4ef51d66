#include "cli/bench/size.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <optional>
#include <stdexcept>

#include <fmt/core.h>

namespace tensorcall::cli {
namespace {

// An echo holds four times this.
constexpr std::size_t kLargest = std::size_t{8} << 30;

std::optional<int> shift_of(std::string unit) {
  std::transform(unit.begin(), unit.end(), unit.begin(), [](unsigned char c) { return std::tolower(c); });
  if (unit.empty() || unit == "b") return 0;
  const std::size_t prefix = std::string_view("kmg").find(unit.front());
  const std::string rest = unit.substr(1);
  if (prefix == std::string_view::npos || !(rest.empty() || rest == "b" || rest == "ib")) return std::nullopt;
  return 10 * (prefix + 1);
}

}  // namespace

std::size_t parse_size(std::string_view text) {
  const char* const end = text.data() + text.size();
  std::size_t count = 0;
  const auto [unit, error] = std::from_chars(text.data(), end, count);
  const std::optional<int> shift = shift_of({unit, end});
  if (error == std::errc::invalid_argument || !shift) {
    throw std::invalid_argument(fmt::format(
        "\"{}\" is not a size: write a whole number, with K, M or G if you like, as in 8, 4K or 1MiB", text));
  }
  if (error == std::errc::result_out_of_range || count > kLargest >> *shift) {
    throw std::invalid_argument(
        fmt::format("\"{}\" is too large: the most is {}", text, format_size(kLargest)));
  }
  return count << *shift;
}

std::string format_size(std::size_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB"};
  std::size_t unit = 0;
  for (; bytes != 0 && bytes % 1024 == 0 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return fmt::format("{} {}", bytes, kUnits[unit]);
}

}  // namespace tensorcall::cli
