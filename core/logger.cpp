#include "core/logger.h"

#include <array>
#include <cstdio>

namespace tensorcall::core {

Logger::Logger(const Options& options)
    : name_(options.name), threshold_(options.log_level), sink_(options.log) {}

void Logger::write(LogLevel level, std::string_view line) const noexcept {
  static constexpr std::array kLevels{"debug", "info", "warning", "error"};
  try {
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
