// One life of one rank: `chaos_rank NAME LIFE SEED RATE PEER...`, with the agent's options in the
// environment.
//
// Once it has joined it prints its rank and incarnation, and makes up to RATE calls a second to the peers. It
// answers each line of its input with one of its own:
//
//   call PEER BYTES REPLY_BYTES SECONDS     the outcome
//   garble PEER BYTES REPLY_BYTES SECONDS   the same, for a request with a wrong bit
//   members                                 NAME:RANK:INCARNATION for each
//   watched                                 the same, as watch_members has told it
//   transport PEER                          its name
//
// At the end of its input it shuts down, with whatever calls are under way.

#include <atomic>
#include <iostream>
#include <set>
#include <sstream>
#include <thread>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "tests/chaos/journal.h"
#include "tests/chaos/workload.h"

namespace chaos {
namespace {

using namespace std::chrono_literals;

// The exit status of one that could not join or was put out, as in check.py.
constexpr int kNoMember = 3;

std::atomic<bool> has_noted_rank = false;

std::string describe(const tc::Member& member) {
  return fmt::format("{}:{}:{}", member.name, member.rank, member.incarnation);
}

class Rank {
 public:
  Rank(const tc::Options& options, Workload& workload) : workload_(workload), agent_(options) {
    workload.serve_on(agent_);
    agent_.watch_members([this](const tc::MemberChange& change) { on_change(change); });
  }

  int live(double rate) {
    try {
      agent_.join();
    } catch (const tc::Error& error) {
      note("refused | {}", error.what());
      return kNoMember;
    }
    const std::vector<tc::Member> members = agent_.members();
    const tc::Member& self =
        members.at(std::ranges::find(members, agent_.rank(), &tc::Member::rank) - members.begin());
    note("member rank={} incarnation={}", self.rank, self.incarnation);
    has_noted_rank = true;
    has_noted_rank.notify_all();
    std::cout << describe(self) << std::endl;
    {
      std::vector<std::jthread> callers;
      if (rate > 0) {
        // All async calls come from one thread, so the journal has them in the order in which they were made.
        callers.push_back(
            keep_calling({Style::async, Style::async, Style::async, Style::cancelled}, rate / 2));
        callers.push_back(keep_calling({Style::blocking}, rate / 4));
        callers.push_back(keep_calling({Style::blocking, Style::one_way, Style::one_way}, rate / 4));
      }
      for (std::string line; std::getline(std::cin, line);) std::cout << obey(line) << std::endl;
    }
    note("shutdown");
    agent_.shutdown();
    return 0;
  }

 private:
  std::jthread keep_calling(std::vector<Style> styles, double rate) {
    return std::jthread([this, styles = std::move(styles), rate](const std::stop_token& stop) {
      // In bursts, so that calls also meet each other.
      while (!stop.stop_requested()) {
        for (const Style style : styles) workload_.make_any(style);
        std::this_thread::sleep_for(Seconds(static_cast<double>(styles.size()) / rate));
      }
    });
  }

  std::string obey(const std::string& line) {
    std::istringstream words(line);
    std::string command;
    Plan plan;
    double seconds = 0;
    words >> command >> plan.peer >> plan.label.bytes >> plan.label.reply_bytes >> seconds;
    if (command == "call" || command == "garble") {
      plan.timeout = std::chrono::duration_cast<tc::Duration>(Seconds(seconds));
      plan.is_garbled = command == "garble";
      return workload_.make(plan);
    }
    if (command == "transport") return agent_.stats(plan.peer).transport;
    std::set<std::string> members;
    if (command == "members") {
      for (const tc::Member& member : agent_.members()) members.insert(describe(member));
    } else if (command == "watched") {
      const std::lock_guard lock(mutex_);
      members = watched_;
    } else {
      throw std::invalid_argument("no such command: " + line);
    }
    return fmt::format("{}", fmt::join(members, " "));
  }

  void on_change(const tc::MemberChange& change) {
    const bool has_joined = change.kind == tc::MemberChange::Kind::joined;
    const std::string member = describe(change.member);
    note("{} member={}", has_joined ? "joined" : "left", member);
    const std::lock_guard lock(mutex_);
    has_joined ? void(watched_.insert(member)) : void(watched_.erase(member));
  }

  Workload& workload_;
  std::mutex mutex_;
  std::set<std::string> watched_;
  tc::ProcessGroupAgent agent_;
};

}  // namespace
}  // namespace chaos

int main(int argc, char** argv) {
  namespace tc = tensorcall;
  const std::vector<std::string> words(argv + 1, argv + argc);
  tc::Options options = tc::Options::from_env();
  options.name = words.at(0);
  options.log_level = tc::LogLevel::info;
  options.log = [](tc::LogLevel, std::string_view text) {
    const bool is_put_out = text.starts_with("this agent has been put out of its group");
    chaos::note("{} | {}", is_put_out ? "expelled" : "log", text);
    if (!is_put_out) return;
    chaos::has_noted_rank.wait(false);
    std::_Exit(chaos::kNoMember);
  };
  // Little enough for large calls to wait in the backlog.
  options.credit_bytes = chaos::kMaxBody;
  const double rate = std::stod(words.at(3));
  chaos::Workload workload(std::stoull(words[2]), std::stoull(words[1]), {words.begin() + 4, words.end()});
  return chaos::Rank(options, workload).live(rate);
}
