#include <gtest/gtest.h>

#include <tensorcall/detail/backoff.h>

namespace tensorcall::detail {
namespace {

using namespace std::chrono_literals;

TEST(Backoffs, DoubleUpToTheLongestPause) {
  Backoff backoff(10ms, 50ms);
  for (const Duration pause : {10ms, 20ms, 40ms, 50ms, 50ms}) EXPECT_EQ(backoff.next(), pause);
}

TEST(Backoffs, GrowByHalfWithinALimitThatChanges) {
  Backoff backoff(8ms, 1s, Backoff::Growth::by_half);
  for (const auto& [longest, pause] : {std::pair(20ms, 12ms), {20ms, 18ms}, {10ms, 10ms}, {20ms, 15ms}}) {
    backoff.grow_within(longest);
    EXPECT_EQ(backoff.pause(), pause);
  }
}

TEST(Backoffs, DoNotOverflowWithoutALimit) {
  Backoff backoff(1s, kNoTimeout);
  for (int i = 0; i != 100; ++i) EXPECT_GT(backoff.next_jittered(i), 0s);
  EXPECT_EQ(backoff.pause(), kNoTimeout);
}

TEST(Backoffs, JitterBetweenHalfOfThePauseAndAllOfIt) {
  Backoff backoff(10ns, 10ns);
  EXPECT_EQ(backoff.next_jittered(0), 5ns);
  EXPECT_EQ(backoff.next_jittered(5), 10ns);
  EXPECT_EQ(backoff.next_jittered(6), 5ns);
}

}  // namespace
}  // namespace tensorcall::detail
