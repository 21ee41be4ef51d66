#include "agents/config/slurm_hosts.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdint>

#include <fmt/format.h>

namespace tensorcall::agents {
namespace {

using Names = std::vector<std::string>;

constexpr std::size_t kMostHosts = std::size_t{1} << 20;

// At the commas that are outside brackets.
std::vector<std::string_view> split_list(std::string_view text) {
  std::vector<std::string_view> parts;
  std::size_t start = 0;
  bool is_inside = false;
  for (std::size_t i = 0; i <= text.size(); ++i) {
    if (i == text.size() || (text[i] == ',' && !is_inside)) {
      parts.push_back(text.substr(start, i - start));
      start = i + 1;
    } else if (text[i] == '[' || text[i] == ']') {
      is_inside = text[i] == '[';
    }
  }
  return parts;
}

bool parse_host_number(std::string_view text, std::uint32_t& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

// Of "01-03,7". Each number is at least as wide as the start of its range.
Names numbers_in(std::string_view ranges) {
  Names numbers;
  for (const std::string_view range : split_list(ranges)) {
    const std::size_t dash = range.find('-');
    const std::string_view start = range.substr(0, dash);
    std::uint32_t first = 0;
    std::uint32_t last = 0;
    if (!parse_host_number(start, first) ||
        !parse_host_number(dash == std::string_view::npos ? start : range.substr(dash + 1), last) ||
        last < first || numbers.size() + (last - first) >= kMostHosts)
      return {};
    for (std::uint64_t number = first; number <= last; ++number)
      numbers.push_back(fmt::format("{:0{}}", number, start.size()));
  }
  return numbers;
}

// Of "rack[1-2]n[1-4]".
Names names_in(std::string_view pattern) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  };
  Names names(pattern.empty() ? 0 : 1);
  while (!pattern.empty()) {
    const bool is_range = pattern.front() == '[';
    const std::size_t end = pattern.find(is_range ? ']' : '[');
    const std::string_view part = pattern.substr(0, end);
    if (is_range ? end == std::string_view::npos : !std::ranges::all_of(part, is_plain)) return {};
    const Names endings = is_range ? numbers_in(part.substr(1)) : Names{std::string(part)};
    if (names.size() * endings.size() > kMostHosts) return {};
    Names longer;
    for (const std::string& name : names) {
      for (const std::string& ending : endings) longer.push_back(name + ending);
    }
    names = std::move(longer);
    pattern.remove_prefix(part.size() + (is_range ? 1 : 0));
  }
  return names;
}

}  // namespace

std::vector<std::string> hosts_in(std::string_view list) {
  Names hosts;
  for (const std::string_view pattern : split_list(list)) {
    const Names names = names_in(pattern);
    if (names.empty() || hosts.size() + names.size() > kMostHosts) return {};
    hosts.insert(hosts.end(), names.begin(), names.end());
  }
  return hosts;
}

}  // namespace tensorcall::agents
