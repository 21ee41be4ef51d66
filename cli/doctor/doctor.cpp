#include "cli/doctor/doctor.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <tensorcall/detail/inspection.h>
#include <tensorcall/error.h>

#include "cli/common/display.h"
#include "cli/common/json.h"
#include "cli/doctor/system_limits.h"
#include "cli/doctor/transport_probe.h"
#include "cli/waits/wait_report.h"

namespace tensorcall::cli {
namespace {

const char* remedy_for(const std::string& transport) {
  if (transport == "shm")
    return "Allow memfd_create and Unix sockets, and lift `ulimit -f`. Until then calls take TCP, which is "
           "slower.";
  if (transport == "tcp")
    return "Bring the loopback interface up, and check the limits, TENSORCALL_PORT_RANGE and "
           "TENSORCALL_NETWORK_INTERFACE.";
  if (transport == "tensorpipe")
    return "Build with libtensorpipe-dev and leave TENSORCALL_TLS unset, or take it out of "
           "TENSORCALL_TRANSPORTS.";
  if (transport == "ucx")
    return "Build with libucx-dev, have UCX 1.13 or later in the library path, check UCX_TLS and "
           "UCX_NET_DEVICES, "
           "and leave TENSORCALL_TLS unset. Or take it out of TENSORCALL_TRANSPORTS.";
  return "Use a GPU and a driver that can export memory, in the default compute mode. Until then CUDA "
         "tensors go through the host.";
}

// Each finding goes into the JSON, and as a row onto the screen.
class Examination {
 public:
  explicit Examination(const DoctorPlan& plan) {
    try {
      // A job that nobody has named has no say in what is checked on this machine.
      options_ = plan.target.found ? Target().options() : plan.target.options();
    } catch (const UsageError& error) {
      add_problem(error.what(), "Correct that, and run this again.");
      return;
    }
    if (!examine_limits()) return;
    const Json machine = json_of(detail::survey_machine(options_));
    for (const char* name : {"shm", "tcp", "ucx", "tensorpipe"})
      add_transport(name, run_probe({name}), is_wanted(name));
    examine_rdma(machine["rdma"]);
    examine_gpus(machine["gpus"]);
    examine_choice();
    examine_trace_folder();
    examine_address(machine["address"]);
    examine_token(machine["token"]);
    examine_encryption();
    if (plan.target.found) {
      options_ = plan.target.options();
      is_group_unnamed_ = true;
    }
    if (plan.target.is_given() || plan.stacks) examine_group(plan.stacks);
  }

  bool is_clean() const { return found_["problems"].empty(); }
  const Json& json() const { return found_; }

  std::string text() const {
    constexpr std::size_t kMostChains = 10;
    std::string text =
        table_of(rows_) + (found_.contains("waiting") ? wait_report_text(found_, kMostChains) : "");
    if (is_clean() && found_.contains("unanswered")) {
      text += "\nThis machine has no problem, but the job could not be examined.\n";
    } else if (is_clean() && found_.value("waiting", Json::array()).empty()) {
      text += "\nNo problem found.\n";
    } else if (is_clean()) {
      text +=
          "\nThe calls above form no cycle that can be seen from here. If they should have ended by now, "
          "look at the last line of each chain";
      text += found_.contains("stacks") ? ".\n" : ", whose stack --stacks shows.\n";
    }
    for (const Json& each : found_["problems"])
      text += fmt::format("\nProblem: {}\n Remedy: {}\n", printable(each.value("problem", "")),
                          printable(each.value("remedy", "")));
    return text;
  }

 private:
  bool is_wanted(const std::string& transport) const {
    return std::ranges::count(options_.transports, transport) != 0;
  }

  void add_problem(const std::string& problem, const std::string& remedy) {
    found_["problems"].push_back({{"problem", problem}, {"remedy", remedy}});
  }

  static std::string in_words(const ProbeResult& result) {
    if (!result.failure.empty()) return "cannot be used: " + result.failure;
    return fmt::format("works between two processes, at {} a call{}{}", in_time(result.round_trip_seconds),
                       result.lanes.empty() ? "" : ", over ", fmt::join(result.lanes, ", "));
  }

  static Json as_json(const ProbeResult& result) {
    if (!result.failure.empty()) return {{"works", false}, {"reason", result.failure}};
    Json found = {{"works", true}, {"round_trip_seconds", result.round_trip_seconds}};
    if (!result.lanes.empty()) found["lanes"] = result.lanes;
    return found;
  }

  void add_transport(const std::string& name, const ProbeResult& result, bool is_needed) {
    found_["transports"][name] = as_json(result);
    rows_.push_back({name, in_words(result) + (is_wanted(name) ? "" : " (not in TENSORCALL_TRANSPORTS)")});
    if (is_needed && !result.failure.empty()) add_problem(name + " " + in_words(result), remedy_for(name));
  }

  // UCX drops a module that does not load without a word, and is then left with its tcp.
  void examine_rdma(const Json& survey) {
    found_["rdma"] = survey;
    const auto ports = survey.value("ports", std::vector<std::string>());
    if (ports.empty()) return;
    const std::string names = fmt::format("{}", fmt::join(ports, ", "));
    const std::string advice =
        is_wanted("ucx") ? "" : "set TENSORCALL_TRANSPORTS=shm,ucx to use RDMA between machines, unencrypted";
    if (!advice.empty()) found_["rdma"]["advice"] = advice;
    rows_.push_back({"rdma", advice.empty() ? names : names + ": " + advice});
    const auto lanes = found_["transports"]["ucx"].value("lanes", std::vector<std::string>());
    const auto is_tcp = [](const std::string& lane) { return lane.starts_with("tcp/"); };
    if (is_wanted("ucx") && !lanes.empty() && std::ranges::all_of(lanes, is_tcp))
      add_problem(
          fmt::format("UCX takes its tcp, and not {}", names),
          "See that `ucx_info -d` lists the device, and check UCX_TLS, UCX_NET_DEVICES and `ulimit -l`.");
  }

  void examine_gpus(const Json& survey) {
    ProbeResult best = {survey.value("failure", "there is no GPU")};
    std::vector<Row> rows;
    found_["gpus"] = survey.value("all", Json::array());
    for (Json& gpu : found_["gpus"]) {
      const ProbeResult result = run_probe({"cuda_ipc", gpu["index"]});
      if (!best.failure.empty()) best = result;
      gpu["ipc"] = as_json(result);
      const std::string label = "GPU " + gpu["index"].dump();
      const std::string model = gpu["total_bytes"] == 0 ? ""
                                                        : fmt::format("{}, {}: ", gpu.value("name", ""),
                                                                      in_bytes(gpu["total_bytes"]));
      rows.push_back({label, model + "IPC " + in_words(result)});
      if (is_wanted("cuda_ipc") && !result.failure.empty())
        add_problem(fmt::format("IPC on {} {}", label, in_words(result)), remedy_for("cuda_ipc"));
    }
    add_transport("cuda_ipc", best, false);
    rows_.insert(rows_.end(), rows.begin(), rows.end());
  }

  void examine_choice() {
    for (const std::string& name : options_.transports) {
      if (!found_["transports"].contains(name))
        add_problem(fmt::format("tensorcall has no transport '{}'", name),
                    "Correct TENSORCALL_TRANSPORTS, unless your program brings that one.");
    }
  }

  // The agent makes what is missing of it.
  void examine_trace_folder() {
    if (options_.trace.empty()) return;
    std::filesystem::path folder = std::filesystem::absolute(options_.trace);
    while (::access(folder.c_str(), F_OK) != 0) folder = folder.parent_path();
    if (!is_directory(folder) || ::access(folder.c_str(), W_OK | X_OK) != 0)
      add_problem(fmt::format("no trace can be written in '{}'", options_.trace),
                  "Set TENSORCALL_TRACE to a folder of your own.");
  }

  void examine_address(const Json& survey) {
    found_["address"] = survey;
    if (survey.contains("failure"))
      return add_problem(
          survey["failure"],
          "Correct that. MASTER_ADDR is rank 0's host, and `ip address` lists the interfaces.");
    const std::string address = survey["address"];
    const bool is_local = address.starts_with("127.") || address == "::1";
    rows_.push_back(
        {"address", fmt::format("{}, by {}{}", address, survey.value("chosen_by", ""),
                                is_local ? "; other machines need rank 0's real name in MASTER_ADDR" : "")});
  }

  void examine_token(const Json& survey) {
    constexpr int kShortestSafe = 16;
    found_["token"] = survey;
    if (survey.contains("failure"))
      return add_problem(survey["failure"],
                         "Set TENSORCALL_TOKEN, or make that file your own, with `chmod 600`.");
    rows_.push_back(
        {"token", fmt::format("{} bytes, from {}", survey.value("length", 0), survey.value("source", ""))});
    if (survey["length"] < kShortestSafe)
      add_problem("the token is so short that it can be guessed, so it is refused beyond loopback",
                  "Give every rank the output of `openssl rand -hex 32`.");
  }

  void examine_encryption() {
    const std::optional<bool>& tls = options_.tls;
    found_["tls"] = !tls ? "between machines" : *tls ? "on all TCP connections" : "off";
    std::vector<std::string> gaps;
    for (const char* name : {"ucx", "tensorpipe"}) {
      if (!tls && is_wanted(name)) gaps.emplace_back(name);
    }
    rows_.push_back({"tls", fmt::format("{}{}{}", found_["tls"].get<std::string>(),
                                        gaps.empty() ? "" : ", but not over ", fmt::join(gaps, " or "))});
  }

  // Returns false if there are too few descriptors to learn anything from a call.
  bool examine_limits() {
    Row shown;
    for (const SystemLimit& limit : system_limits(options_)) {
      const auto amount = [&](std::uint64_t count) {
        return limit.is_bytes ? in_bytes(static_cast<double>(count)) : std::to_string(count);
      };
      found_["limits"][limit.name] = {{"limit", limit.value ? Json(*limit.value) : Json()},
                                      {"needed", limit.needed}};
      if (!limit.value) continue;
      shown.push_back(limit.name + " " + amount(*limit.value));
      if (limit.bites())
        add_problem(fmt::format("the limit on {} is {}, and below {} {}", limit.name, amount(*limit.value),
                                amount(limit.needed), limit.harm),
                    limit.remedy);
    }
    rows_.push_back({"limits", fmt::format("{}", fmt::join(shown, ", "))});
    return found_["limits"]["descriptors"]["limit"] >= 64;
  }

  // Returns the last look. A member looks at Python's locks only once a handler has run for half a second.
  Json examine_waits(detail::Observer& observer, bool with_stacks) {
    using namespace std::chrono_literals;
    Json earlier = Json::array();
    Json later = json_of(observer.look(5s));
    for (int looks = 0; looks != 2 && has_waits(later); ++looks) {
      std::this_thread::sleep_for(550ms);
      earlier = std::exchange(later, json_of(observer.look(5s)));
    }
    found_.update(wait_report(earlier, later, with_stacks));
    for (const Json& steps : found_["deadlocks"])
      add_problem(describe_deadlock(steps), remedy_for_deadlock(steps));
    return later;
  }

  void examine_group(bool with_stacks) {
    Json members = found_["members"] = Json::array();
    try {
      detail::Observer observer(options_, with_stacks);
      for (const Json& seen : examine_waits(observer, with_stacks)) {
        Json& member = members.emplace_back();
        for (const char* key : {"rank", "name", "state", "reason", "host", "pid", "reached_by"}) {
          if (seen.contains(key)) member[key] = seen[key];
        }
      }
    } catch (const Error& error) {
      if (is_group_unnamed_) {
        found_["unanswered"] = error.what();
        return rows_.push_back(
            {"group", "does not answer: the job may be starting or ending. With --pid, this says more"});
      }
      return add_problem(error.what(),
                         "Give the job's MASTER_ADDR:MASTER_PORT, with its TENSORCALL_TOKEN and "
                         "TENSORCALL_TLS, or a rank's --pid. "
                         "All must have joined, and those ports be open.");
    }
    const auto answering = std::count_if(members.begin(), members.end(),
                                         [](const Json& each) { return each["state"] == "answers"; });
    rows_.push_back({"group", fmt::format("{} of {} members are reached, and have proved the token",
                                          answering, members.size())});
    for (const Json& member : members) examine_member(member);
    found_["members"] = std::move(members);
  }

  void examine_member(const Json& member) {
    const std::string label = "rank " + member["rank"].dump();
    if (member["state"] == "answers") return;
    if (member["state"] == "dials_only") return rows_.push_back({label, member["reason"]});
    if (member["state"] == "unreachable" && is_group_unnamed_)
      return rows_.push_back({label, "is not reached, and may have ended: " + member.value("reason", "")});
    add_problem(fmt::format("{} ({}) is not reached: {}", label, member.value("name", ""),
                            member.value("reason", "")),
                "See that it runs and is not stopped. Behind a firewall, give it a TENSORCALL_PORT_RANGE "
                "that is open; with several "
                "networks, its TENSORCALL_NETWORK_INTERFACE.");
  }

  Options options_;
  // The doctor has found the job by itself, so it may be starting or ending, or have no agent.
  bool is_group_unnamed_ = false;
  Json found_ = {{"problems", Json::array()}};
  std::vector<Row> rows_;
};

}  // namespace

bool run_doctor(const DoctorPlan& plan) {
  const Examination examination(plan);
  fmt::print("{}", plan.json ? line_of(examination.json()) + "\n" : examination.text());
  return examination.is_clean();
}

}  // namespace tensorcall::cli
