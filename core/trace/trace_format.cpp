#include "core/trace/trace_format.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/os/usage.h"

namespace tensorcall::core {
namespace {

constexpr std::array<std::string_view, 11> kCategoryNames = {
    "encode", "transfer", "queue",     "handler",       "decode", "wait",
    "call",   "failure",  "computing", "communicating", "waiting"};

std::string json_string(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string first_line_of(const std::string& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

// Exactly, so that spans that nest here nest in the file.
std::string in_microseconds(Duration time) {
  return fmt::format("{}.{:03}", time.count() / 1000, time.count() % 1000);
}

std::string arguments_of(const TraceEvent& event) {
  std::string text;
  if (!event.function.empty()) text += ",\"function\":" + json_string(event.function);
  if (event.peer >= 0) text += fmt::format(",\"peer\":{}", event.peer);
  if (event.value != 0) text += fmt::format(",\"bytes\":{:.0f}", event.value);
  return text.empty() ? text : ",\"args\":{" + text.substr(1) + "}";
}

}  // namespace

// Processes with one kernel and one time namespace have the same monotonic clock.
std::string trace_opening(int rank, const std::string& name) {
  std::error_code without_namespaces;
  const std::string clock = first_line_of("/proc/sys/kernel/random/boot_id") +
                            std::filesystem::read_symlink("/proc/self/ns/time", without_namespaces).native();
  const auto to_wall_clock =
      std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch();
  return fmt::format(
      "[\n"
      R"({{"ph":"M","name":"tensorcall","pid":{0},"tid":{1},"args":{{"version":2,"rank":{2},"name":{3},"clock":{4},"wall_offset_us":{5}}}}},)"
      "\n"
      R"({{"ph":"M","name":"process_name","pid":{0},"tid":{1},"args":{{"name":{6}}}}})",
      ::getpid(), ::syscall(SYS_gettid), rank, json_string(name), json_string(clock),
      std::chrono::duration_cast<std::chrono::microseconds>(to_wall_clock).count(),
      json_string(fmt::format("rank {} ({})", rank, name)));
}

void append_thread_name(std::string& text, int thread) {
  const std::string name = name_of_thread(thread);
  if (name.empty()) return;
  text += ",\n" + fmt::format(R"({{"ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":{}}}}})",
                              ::getpid(), thread, json_string(name));
}

void append_event(std::string& text, const TraceEvent& event, int process) {
  const std::string_view category = kCategoryNames.at(static_cast<std::size_t>(event.category));
  const std::string name = event.name.empty() ? fmt::format("\"{}\"", category) : json_string(event.name);
  const auto append = [&](char phase, Time time, const std::string& rest) {
    fmt::format_to(std::back_inserter(text),
                   ",\n{{\"ph\":\"{}\",\"cat\":\"{}\",\"name\":{},\"ts\":{},\"pid\":{},\"tid\":{}{}}}", phase,
                   phase == 'C' ? "counter" : category, name, in_microseconds(time.time_since_epoch()),
                   process, event.thread, rest);
  };
  using Part = TraceEvent::Part;
  switch (event.type) {
    case TraceEvent::Type::span:
      if (event.part == Part::beginning)
        return append('B', event.start, fmt::format(R"(,"id":"{:#x}"{})", event.id, arguments_of(event)));
      if (event.part == Part::ending)
        return append('E', event.end, fmt::format(R"(,"id":"{:#x}")", event.id));
      return append('X', event.start,
                    ",\"dur\":" + in_microseconds(event.end - event.start) + arguments_of(event));
    case TraceEvent::Type::flight: {
      const std::string id = fmt::format(R"(,"id2":{{"local":"{:#x}"}})", event.id);
      if (event.part != Part::ending) append('b', event.start, id + arguments_of(event));
      if (event.part != Part::beginning) append('e', event.end, id);
      return;
    }
    case TraceEvent::Type::arrow_from:
      return append('s', event.start, fmt::format(R"(,"id":"{:#x}")", event.id));
    case TraceEvent::Type::arrow_to:
      return append('f', event.start, fmt::format(R"(,"id":"{:#x}","bp":"e")", event.id));
    case TraceEvent::Type::counter:
      return append('C', event.start, fmt::format(R"(,"args":{{"value":{:.3f}}})", event.value));
    case TraceEvent::Type::thread_counter:
      return append('C', event.start,
                    fmt::format(R"(,"id":"{}","args":{{"value":{:.3f}}})", event.id, event.value));
  }
}

}  // namespace tensorcall::core
