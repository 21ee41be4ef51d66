#include "cli/bench/duration.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <stdexcept>
#include <string>
#include <utility>

#include <fmt/core.h>

namespace tensorcall::cli {
namespace {

constexpr bench::Seconds kLongest{10};

// Each has its count in a second. Keyboards give either the micro sign or the Greek letter.
constexpr std::array<std::pair<std::string_view, double>, 6> kUnits = {
    {{"ns", 1e9}, {"us", 1e6}, {"\u00b5s", 1e6}, {"\u03bcs", 1e6}, {"ms", 1e3}, {"s", 1}}};

}  // namespace

bench::Seconds parse_duration(std::string_view text) {
  const char* const end = text.data() + text.size();
  double count = 0;
  const auto [rest, error] = std::from_chars(text.data(), end, count);
  std::string name(std::find_if(rest, end, [](char c) { return c != ' '; }), end);
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  const auto* const unit = std::ranges::find(kUnits, name, [](const auto& each) { return each.first; });

  const bool is_number = error == std::errc() && count >= 0;
  if (is_number && count == 0 && name.empty()) return {};
  if (!is_number || unit == kUnits.end()) {
    throw std::invalid_argument(
        fmt::format("\"{}\" is not a time: write a number with ns, us, ms or s, as in 50us or 0.2ms", text));
  }
  const bench::Seconds time(count / unit->second);
  if (time > kLongest)
    throw std::invalid_argument(fmt::format("\"{}\" is too long: the most is {}s", text, kLongest.count()));
  return time;
}

}  // namespace tensorcall::cli
