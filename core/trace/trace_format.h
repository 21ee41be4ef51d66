// The lines of a trace file, which is a JSON array with one event on each. docs/traces.md describes them.
#pragma once

#include <string>

#include "core/trace/tracer.h"

namespace tensorcall::core {

// Opens the array, and says whose trace it is and which clock it has.
std::string trace_opening(int rank, const std::string& name);
inline constexpr std::string_view kTraceClosing = "\n]\n";

// These append to the array.
void append_thread_name(std::string& text, int thread);
void append_event(std::string& text, const TraceEvent& event, int process);

}  // namespace tensorcall::core
