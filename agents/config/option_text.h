// Refuses text in the options that the system, or an error message, would take to end early.
#pragma once

#include <climits>
#include <string_view>

#include <fmt/core.h>

#include <tensorcall/error.h>
#include <tensorcall/options.h>

#include "core/trace/text.h"

namespace tensorcall::agents {

inline void require_sound_text(std::string_view option, std::string_view text) {
  if (text.size() > PATH_MAX)
    throw UsageError(fmt::format("{} has {} bytes, but may have {} at most", option, text.size(), PATH_MAX));
  if (text.find('\0') != std::string_view::npos)
    throw UsageError(
        fmt::format("{} is '{}', but cannot have a NUL character", option, core::escaped_name(text)));
}

// A token may be any bytes, and is never shown.
inline Options with_sound_text(Options options) {
  require_sound_text("name", options.name);
  require_sound_text("master_addr", options.master_addr);
  require_sound_text("group", options.group);
  require_sound_text("job_id", options.job_id);
  require_sound_text("rendezvous_file", options.rendezvous_file);
  require_sound_text("rendezvous_transport", options.rendezvous_transport);
  require_sound_text("network_interface", options.network_interface);
  require_sound_text("trace", options.trace);
  require_sound_text("metrics_host", options.metrics_host);
  for (const std::string& transport : options.transports)
    require_sound_text("a name in transports", transport);
  for (const auto& [peer, device_map] : options.device_maps)
    require_sound_text("a name in device_maps", peer);
  return options;
}

}  // namespace tensorcall::agents
