#include "cli/trace/merge.h"

#include <cmath>
#include <cstring>
#include <fstream>
#include <map>

#include <fmt/core.h>

#include "cli/trace/report_page.h"
#include "cli/trace/trace_set.h"

namespace tensorcall::cli {
namespace {

// Machines may use the same ids, so processes and threads are numbered anew. A program's thread has its
// process's.
void write_merged(std::ostream& out, const std::vector<TracedRank>& run) {
  const char* separator = "[\n";
  std::size_t process = 0;
  std::size_t last_thread = run.size();
  for (const TracedRank& rank : run) {
    std::map<int, std::size_t> threads = {{rank.file.program_thread, ++process}};
    const auto renumbered = [&](int own) {
      std::size_t& thread = threads[own];
      return thread != 0 ? thread : thread = ++last_thread;
    };
    rank.read([&](Json& event) {
      if (event["ph"] == "M" && event["name"] == "tensorcall")
        event = {{"ph", "M"},
                 {"name", "process_sort_index"},
                 {"tid", event["tid"]},
                 {"args", {{"sort_index", process}}}};
      event["pid"] = process;
      event["tid"] = renumbered(event.at("tid"));
      if (event["ph"] == "C" && event.contains("id"))
        event["id"] = std::to_string(renumbered(std::stoi(event["id"].get<std::string>())));
      if (event.contains("ts"))
        event["ts"] = std::round((event["ts"].get<double>() + rank.shift) * 1000) / 1000;
      out << std::exchange(separator, ",\n") << line_of(event);
    });
  }
  out << "\n]\n";
}

void write_output(const TracePlan& plan, const char* usual_name,
                  void (*write)(std::ostream&, const std::vector<TracedRank>&)) {
  const std::vector<TracedRank> run = read_run(plan.inputs);
  const std::filesystem::path path =
      plan.output.empty() ? run.front().file.path.parent_path() / usual_name : plan.output;
  for (const TracedRank& rank : run) {
    if (std::error_code is_new; equivalent(path, rank.file.path, is_new))
      throw std::runtime_error(fmt::format("{} is one of the traces: choose another output", path.native()));
  }
  std::ofstream out(path);
  if (out) write(out, run);
  if (!out.flush())
    throw std::runtime_error(fmt::format("cannot write {}: {}", path.native(), std::strerror(errno)));
  fmt::print("{}\n", path.native());
}

}  // namespace

void run_merge(const TracePlan& plan) { write_output(plan, "merged.json", write_merged); }
void run_report(const TracePlan& plan) { write_output(plan, "report.html", write_report); }

}  // namespace tensorcall::cli
