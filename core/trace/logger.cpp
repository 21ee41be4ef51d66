#include "core/trace/logger.h"

#include <array>
#include <cstdio>

#include "core/trace/text.h"

namespace tensorcall::core {
namespace {

// Names and errors come from users and peers. Further lines are indented, so that none can pass for an entry.
std::string as_one_entry(std::string_view text) {
  std::string entry;
  for (const char each : escaped(text)) {
    entry += each;
    if (each == '\n') entry += "  ";
  }
  return entry;
}

}  // namespace

Logger::Logger(const Options& options)
    : name_(escaped_name(options.name)), threshold_(options.log_level), sink_(options.log) {}

void Logger::write(LogLevel level, std::string_view text) const noexcept {
  static constexpr std::array kLevels{"debug", "info", "warning", "error"};
  try {
    const std::string line = as_one_entry(text);
    if (sink_) {
      sink_(level, line);
    } else {
      fmt::print(stderr, "tensorcall {} [{}]: {}\n", kLevels.at(static_cast<std::size_t>(level)), name_,
                 line);
    }
  } catch (...) {
    // A log that cannot be written must not fail the call that it is about.
  }
}

}  // namespace tensorcall::core
