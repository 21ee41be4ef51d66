// An agent whose peer, vandal.cpp, writes random bytes over their shared rings while calls go both ways.
#include "tests/fuzz/corruption.h"

#include <csignal>
#include <set>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

TEST(Corruption, EndsTheConnectionAndHarmsNoOtherMember) {
  // The vandal takes a new seed for each connection.
  const char* wanted = std::getenv("TENSORCALL_TEST_SEEDS");
  const std::size_t seeds = wanted != nullptr ? std::stoul(wanted) : 24;
  Job job(3, "shm", prepare_for_damage, {}, "vandal");
  job.agent.serve("echo", [](Value value) { return value; });

  std::set<Inode> seen;
  bool was_reported = false;
  for (std::size_t ended = 0; ended < seeds || !was_reported;) {
    // Either end may be the first to notice.
    ASSERT_LT(ended, seeds + 200) << "no error has named the damage";
    const std::size_t before = ended;
    ASSERT_TRUE(eventually([&] {
      was_reported |= call_in_a_burst(job.agent, 1).find("corrupted the shared ring") != std::string::npos;
      const std::multimap<Inode, void*> open = mapped_rings();
      for (const auto& [inode, address] : open) seen.insert(inode);
      ended = seen.size() - open.size();
      return ended > before;
    })) << "a connection outlasts the damage, after "
        << before << " that did not";
    ASSERT_TRUE(has_pattern(job.agent.call<Tensor>(2, "ask back", pattern(10'000)), 10'000));
  }

  ::kill(job.process(1).id(), SIGKILL);
  EXPECT_EQ(job.process(1).wait(), SIGKILL) << "the vandal reads those rings too, and did not survive";
}

}  // namespace
}  // namespace tensorcall::test
