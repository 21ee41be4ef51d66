// One rank's trace, as docs/traces.md lays it out. It is read event by event, and never held whole.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "cli/common/json.h"

namespace tensorcall::cli {

struct TraceFile {
  // Returns nothing for a rank that was killed before its first event.
  // Both of these throw std::runtime_error for what is no trace, and name the file.
  static std::optional<TraceFile> open(const std::filesystem::path& path);
  // Returns false if the file breaks off, as a killed rank's does.
  bool read(const std::function<void(Json& event)>& visit) const;

  std::string label() const;

  std::filesystem::path path;
  int rank = 0;
  std::string name;
  // Files with the same one have the same time.
  std::string clock;
  // Times are in microseconds. This one is added to get the system's time of day.
  double wall_offset = 0;
  int program_thread = 0;
  // Version 1 has no failures, and samples the processor time of no thread but the program's.
  int version = 0;
};

}  // namespace tensorcall::cli
