#include "cli/common/display.h"

#include <algorithm>
#include <initializer_list>

#include <fmt/core.h>

#include <tensorcall/detail/escaping.h>

namespace tensorcall::cli {
namespace {

// Each unit is a thousand of the one before.
std::string scaled(double number, std::initializer_list<const char*> units) {
  const auto* unit = units.begin();
  for (; number >= 999.5 && unit + 1 != units.end(); ++unit) number /= 1000;
  const int decimals = unit == units.begin() || number >= 99.95 ? 0 : number >= 9.995 ? 1 : 2;
  return fmt::format("{:.{}f} {}", number, decimals, *unit);
}

std::size_t width_of(const std::string& text) {
  return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xc0) != 0x80; });
}

}  // namespace

std::string in_bytes(double bytes) { return scaled(bytes, {"B", "kB", "MB", "GB", "TB"}); }
std::string in_time(double seconds) { return scaled(seconds * 1e9, {"ns", "us", "ms", "s"}); }

std::string printable(std::string_view text) { return detail::escaped_name(text, text.size()); }

std::string table_of(const std::vector<Row>& rows) {
  std::vector<std::size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i + 1 < row.size(); ++i) widths[i] = std::max(widths[i], width_of(row[i]));
  }
  std::string text;
  for (const Row& row : rows) {
    for (std::size_t i = 0; i != row.size(); ++i)
      text +=
          printable(row[i]) + std::string(i + 1 == row.size() ? 0 : widths[i] - width_of(row[i]) + 2, ' ');
    text += '\n';
  }
  return text;
}

}  // namespace tensorcall::cli
