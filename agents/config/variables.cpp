#include "agents/config/variables.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <sstream>

#include <fmt/format.h>

#include <tensorcall/error.h>

#include "agents/config/validate_options.h"

namespace tensorcall::agents::variables {
namespace {

std::string lower_case_of(const char* name) {
  std::string text = text_of(name);
  std::transform(text.begin(), text.end(), text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

bool parse(std::string_view text, int& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() && number >= 0;
}

std::optional<Duration> parse_seconds(std::string_view text) {
  double seconds = 0;
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, seconds);
  const std::string_view unit = trimmed({end, last});
  if (error != std::errc() || !(seconds >= 0) || (!unit.empty() && unit != "s")) return std::nullopt;
  const std::chrono::duration<double> time(seconds);
  return time < kNoTimeout / 2 ? std::chrono::ceil<Duration>(time) : kNoTimeout;
}

}  // namespace

std::string text_of(const char* name) {
  const char* value = std::getenv(name);
  return std::string(trimmed(value != nullptr ? value : ""));
}

bool is_set(const char* name) { return !text_of(name).empty(); }

void read(const char* name, std::string& option) {
  if (std::string text = text_of(name); !text.empty()) option = std::move(text);
}

void read(const char* name, int& option) {
  const std::string text = text_of(name);
  if (!text.empty() && !parse(text, option)) {
    throw UsageError(fmt::format("{} is '{}', but must be a whole number from 0 to 2147483647", name, text));
  }
}

void read(const char* name, PortRange& option) {
  const std::string text = text_of(name);
  if (text.empty()) return;
  const std::size_t dash = text.find('-');
  const std::string first = text.substr(0, dash);
  const std::string last = dash == std::string::npos ? first : text.substr(dash + 1);
  if (!parse(trimmed(first), option.first) || !parse(trimmed(last), option.last)) {
    throw UsageError(fmt::format("{} is '{}', but must be a range of ports such as 40000-40100", name, text));
  }
}

void read(const char* name, std::vector<std::string>& option) {
  std::string text = lower_case_of(name);
  if (text.empty()) return;
  std::replace(text.begin(), text.end(), ',', ' ');
  option.clear();
  std::istringstream words(text);
  for (std::string word; words >> word;) option.push_back(word);
}

void read(const char* name, LogLevel& option) {
  static constexpr std::array<std::string_view, 4> kLevels{"debug", "info", "warning", "error"};
  const std::string text = lower_case_of(name);
  if (text.empty()) return;
  const auto* level = std::find(kLevels.begin(), kLevels.end(), text);
  if (level == kLevels.end()) {
    throw UsageError(fmt::format("{} is '{}', but must be debug, info, warning or error", name, text));
  }
  option = static_cast<LogLevel>(level - kLevels.begin());
}

void read(const char* name, bool& option) {
  const std::string text = lower_case_of(name);
  if (text.empty()) return;
  option = text == "1" || text == "true" || text == "yes" || text == "on";
  if (!option && text != "0" && text != "false" && text != "no" && text != "off")
    throw UsageError(fmt::format("{} is '{}', but must be 1 or 0", name, text));
}

void read(const char* name, std::optional<bool>& option) {
  if (is_set(name)) read(name, option.emplace());
}

void read(const char* name, Duration& option) {
  const std::string text = lower_case_of(name);
  if (text.empty()) return;
  const std::optional<Duration> time = parse_seconds(text);
  if (!time) throw UsageError(fmt::format("{} is '{}', but must be a number of seconds", name, text));
  option = *time;
}

std::optional<Duration> timeout_in(const char* name) {
  const std::string text = lower_case_of(name);
  if (text.empty()) return std::nullopt;
  const std::optional<Duration> time = text == "none" ? kNoTimeout : parse_seconds(text);
  if (time > Duration::zero()) return time;
  throw UsageError(fmt::format("{} is '{}', but must be a positive number of seconds, or none", name, text));
}

}  // namespace tensorcall::agents::variables
