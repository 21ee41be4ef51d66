// Where one agent's log lines go. Thread-safe.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include <tensorcall/options.h>

namespace tensorcall::core {

class Logger {
 public:
  explicit Logger(const Options& options);

  template <class... Args>
  void log(LogLevel level, fmt::format_string<Args...> format, Args&&... args) const {
    if (level >= threshold_) write(level, fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  void write(LogLevel level, std::string_view text) const noexcept;

  std::string name_;
  LogLevel threshold_;
  std::function<void(LogLevel, std::string_view)> sink_;
};

}  // namespace tensorcall::core
