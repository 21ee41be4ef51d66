// One of two ranks, which is short of something from its first instruction to its shutdown. It exits with the
// Stage that gave an Error, unless it has leaked or cannot work afterwards.

#include "tests/resources/starter.h"

#include <filesystem>

#include "tests/resources/programs.h"
#include "tests/resources/shortage.h"

namespace tensorcall::test {
namespace {

Stage live_once() {
  Stage stage = Stage::construction;
  try {
    Options options = Options::from_env();
    options.join_timeout = options.call_timeout = std::chrono::milliseconds(setting("WAIT_LIMIT_MS"));
    options.log_level = LogLevel::error;
    ProcessGroupAgent agent(options);
    stage = Stage::join;
    agent.join();
    stage = Stage::calls;
    echo_tensors(agent, agent, 1 - agent.rank());
    stage = Stage::shutdown;
    agent.shutdown(options.call_timeout);
    return Stage::end;
  } catch (const Error&) {
    return stage;
  }
}

void work_alone() {
  ProcessGroupAgent agent({.rank = 0, .world_size = 1, .token = "alone"});
  agent.serve("echo", [](Value value) { return value; });
  agent.join();
  echo_tensors(agent, agent, 0);
  agent.shutdown();
}

Int open_descriptors() { return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd")); }

}  // namespace
}  // namespace tensorcall::test

int main() {
  using namespace tensorcall::test;
  end_with_the_test();
  const Int before = open_descriptors();
  run_short_of(static_cast<Shortage>(setting("SHORTAGE")), setting("AMOUNT"));
  const Stage stage = live_once();
  run_short_of(Shortage::none);
  work_alone();
  // libuv keeps one pipe for the life of a process.
  require(open_descriptors() <= before + 2);
  return static_cast<int>(stage);
}
