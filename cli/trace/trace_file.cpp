#include "cli/trace/trace_file.h"

#include <cstring>
#include <fstream>

#include <fmt/core.h>

namespace tensorcall::cli {
namespace {

constexpr int kTraceVersion = 2;
constexpr int kDeepestEvent = 16;

struct HasEnough {};

}  // namespace

std::optional<TraceFile> TraceFile::open(const std::filesystem::path& path) {
  TraceFile file{path};
  try {
    if (!file.read([&](const Json& first) {
          if (first.value("name", "") != "tensorcall")
            throw std::runtime_error("it is not the trace of one rank");
          const Json& about = first.at("args");
          const int version = about.at("version");
          if (version < 1 || version > kTraceVersion)
            throw std::runtime_error("a later release has written it");
          file = {path,
                  about.at("rank"),
                  about.at("name"),
                  about.at("clock"),
                  about.at("wall_offset_us"),
                  first.at("tid"),
                  version};
          throw HasEnough();
        }))
      return std::nullopt;
  } catch (const HasEnough&) {
    return file;
  }
  throw std::runtime_error(fmt::format("cannot read {}: it is not the trace of one rank", path.native()));
}

bool TraceFile::read(const std::function<void(Json&)>& visit) const {
  const auto take = [&](int depth, Json::parse_event_t step, Json& parsed) {
    if (depth > kDeepestEvent)
      throw std::runtime_error(fmt::format("it is nested more than {} deep", kDeepestEvent));
    if (depth != 1 || step != Json::parse_event_t::object_end) return true;
    visit(parsed);
    return false;
  };
  std::ifstream stream(path);
  try {
    if (!stream) throw std::runtime_error(std::strerror(errno));
    std::ignore = Json::parse(stream, take);
    return true;
  } catch (const std::exception& error) {
    if (stream.eof() && dynamic_cast<const Json::parse_error*>(&error) != nullptr) return false;
    throw std::runtime_error(fmt::format("cannot read {}: {}", path.native(), error.what()));
  }
}

std::string TraceFile::label() const { return fmt::format("rank {} ({})", rank, name); }

}  // namespace tensorcall::cli
