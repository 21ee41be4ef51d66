#include "cli/top/top.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <thread>

#include <fmt/core.h>

#include <tensorcall/detail/inspection.h>

#include "cli/top/screen.h"
#include "cli/waits/wait_report.h"

namespace tensorcall::cli {
namespace {

const Json kNothing = Json::object();

const Json& part_of(const Json& whole, const std::string& key) {
  return whole.contains(key) ? whole[key] : kNothing;
}

// Beside each count of calls or of wire bytes, its growth in a second.
void add_rates(Json& now, const Json& before, double seconds) {
  for (const auto& [key, part] : now.items()) {
    if (part.is_object()) add_rates(part, part_of(before, key), seconds);
  }
  for (const std::string key : {"calls", "wire_bytes"}) {
    if (part_of(now, key).is_number())
      now[key + "_per_s"] = (now[key].get<double>() - before.value(key, 0.0)) / seconds;
  }
}

void compare(Json& members, const Json& earlier) {
  for (Json& member : members) {
    const auto before = std::find_if(earlier.begin(), earlier.end(), [&](const Json& each) {
      return each.contains("pid") && each["rank"] == member["rank"] && each["pid"] == part_of(member, "pid");
    });
    if (before == earlier.end()) continue;
    const auto growth = [&](const char* key) { return member.value(key, 0.0) - before->value(key, 0.0); };
    const double seconds = growth("clock_seconds");
    member["cpu_percent"] = 100 * growth("cpu_seconds") / seconds;
    add_rates(member["stats"], before->at("stats"), seconds);
  }
}

bool has_ended(const Json& members) {
  return std::none_of(members.begin(), members.end(), [](const Json& each) {
    return each["state"] == "answers" || each["state"] == "silent";
  });
}

void show(const Json& members, const Json& waits, const TopPlan& plan) {
  winsize terminal{};
  if (plan.json) {
    Json all = {{"members", members}};
    for (Json& member : all["members"]) member.erase("waits");
    all.update(waits);
    fmt::print("{}\n", line_of(all));
  } else if (!plan.once && ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &terminal) == 0 && terminal.ws_row != 0) {
    // Clears the screen, and cuts long lines. Nothing is left to undo on Ctrl-C.
    fmt::print("\x1b[H\x1b[J\x1b[?7l{}\x1b[?7h", top_screen(members, waits, terminal.ws_row - 1));
  } else {
    fmt::print("{}{}", top_screen(members, waits, SIZE_MAX), plan.once ? "" : "\n");
  }
  std::fflush(stdout);
}

}  // namespace

void run_top(const TopPlan& plan) {
  using namespace std::chrono_literals;
  detail::Observer observer(plan.target.options(), plan.stacks);
  const auto interval = std::chrono::ceil<Duration>(std::chrono::duration<double>(plan.interval));
  Json earlier = json_of(observer.look(2s));
  for (Duration pause = std::min<Duration>(interval, 250ms);; pause = interval) {
    std::this_thread::sleep_for(pause);
    Json members = json_of(observer.look(1s));
    compare(members, earlier);
    show(members, wait_report(earlier, members, plan.stacks), plan);
    if (plan.once) return;
    if (has_ended(members))
      return fmt::print(stderr, "tensorcall: no member can be reached, so the group has probably ended\n");
    earlier = std::move(members);
  }
}

}  // namespace tensorcall::cli
