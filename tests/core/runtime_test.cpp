// What the transports stand on: the event loop, timers and the streaming copy.
#include <netinet/in.h>
#include <sys/eventfd.h>

#include <cstring>
#include <future>
#include <random>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <tensorcall/detail/copy.h>

#include "core/memory/parallel_copy.h"
#include "core/os/event_loop.h"
#include "core/os/system.h"
#include "core/os/timer.h"

namespace tensorcall::core {
namespace {

using namespace std::chrono_literals;

TEST(CopyAroundCache, CopiesExactlyAtEveryAlignment) {
  constexpr std::size_t kRoom = 40'000;
  std::string source(kRoom, '\0');
  std::generate(source.begin(), source.end(), std::mt19937(4));
  for (const std::size_t size : {0, 1, 4095, 4096, 16383, 16384, 16384 + 63, 37'001}) {
    for (std::size_t to = 0; to < 64; ++to) {
      for (std::size_t from = 0; from < 16; ++from) {
        std::string actual(kRoom, '.');
        std::string expected = actual;
        expected.replace(to, size, source, from, size);
        detail::copy_around_cache(reinterpret_cast<std::byte*>(&actual[to]),
                                  reinterpret_cast<const std::byte*>(&source[from]), size);
        ASSERT_TRUE(actual == expected) << size << " bytes from " << from << " to " << to;
      }
    }
  }
}

// In these tests the loop is declared last, so that it stops before what its callbacks use is gone.

TEST(EventLoop, RunsPostedCallbacksInOrder) {
  std::vector<int> order;
  EventLoop loop;
  for (const int i : {1, 2}) loop.post([&order, i] { order.push_back(i); });
  loop.post_and_wait([&] { loop.post_and_wait([&] { order.push_back(3); }); });
  EXPECT_THAT(order, testing::ElementsAre(1, 2, 3));
}

TEST(EventLoop, StoppingFreesWhatIsPendingAndDropsWhatComesLater) {
  const auto held = std::make_shared<int>();
  EventLoop loop;
  loop.post_and_wait([&] { loop.after(kNoTimeout, [held] { ADD_FAILURE(); }); });
  loop.stop();
  loop.post([held] { ADD_FAILURE(); });
  loop.post_and_wait([] { ADD_FAILURE(); });
  EXPECT_EQ(held.use_count(), 1);
}

TEST(EventLoop, ACancelledDelayNeverFires) {
  std::promise<void> fired;
  EventLoop loop;
  loop.post([&] {
    loop.cancel(loop.after(0ms, [] { ADD_FAILURE(); }));
    loop.after(1ms, [&] { fired.set_value(); });
  });
  fired.get_future().wait();
}

TEST(EventLoop, AwaitTellsReadinessFromATimeout) {
  for (const bool ready : {false, true}) {
    const Descriptor bell(::eventfd(ready ? 1 : 0, EFD_NONBLOCK));
    std::promise<bool> answer;
    EventLoop loop;
    loop.post([&] {
      loop.await(bell.get(), EventLoop::Event::readable, ready ? 1h : 1ms,
                 [&](bool result) { answer.set_value(result); });
    });
    EXPECT_EQ(answer.get_future().get(), ready);
  }
}

TEST(ParallelCopier, CopiesEveryPieceForCallersThatOverlapOrPause) {
  constexpr std::size_t kPieces = 24;
  constexpr std::size_t kSize = ParallelCopier::kPiece - 3;
  ParallelCopier copier;
  const auto copy_often = [&] {
    std::vector<std::byte> from(kPieces * kSize);
    std::vector<std::byte> to(from.size());
    std::vector<Copy> pieces;
    for (std::size_t at = 0; at != from.size(); at += kSize) pieces.push_back({&from[at], &to[at], kSize});
    for (int round = 1; round != 100; ++round) {
      std::memset(from.data(), round, from.size());
      copier.run(pieces);
      ASSERT_EQ(std::memcmp(from.data(), to.data(), from.size()), 0) << round;
      if (round % 10 == 0) std::this_thread::sleep_for(1ms);
    }
  };
  const std::jthread other(copy_often);
  copy_often();
}

TEST(Timer, ASettingReplacesTheOneBefore) {
  // The second is the clock's zero, which a timerfd would take as "never".
  for (const Time time : {Clock::now() + 1ms, Time()}) {
    std::promise<void> fired;
    EventLoop loop;
    Timer timer(loop, [&] { fired.set_value(); });
    timer.fire_at(kNever);
    timer.fire_at(time);
    EXPECT_EQ(fired.get_future().wait_for(30s), std::future_status::ready);
  }
}

TEST(Timer, RepeatsUntilStopped) {
  int count = 0;
  std::promise<void> later;
  EventLoop loop;
  Timer timer(loop, [&] {
    if (++count != 3) return;
    timer.stop();
    loop.after(3ms, [&] { later.set_value(); });
  });
  loop.post([&] { timer.fire_every(100us); });
  later.get_future().wait();
  loop.post_and_wait([&] { EXPECT_EQ(count, 3); });
}

TEST(Timer, MayBeginAndEndWithinOneCallback) {
  const auto held = std::make_shared<int>();
  EventLoop loop;
  loop.post_and_wait([&] { std::make_unique<Timer>(loop, [held] { ADD_FAILURE(); })->fire_every(1ns); });
  loop.post_and_wait([] {});
  loop.stop();
  EXPECT_EQ(held.use_count(), 1);
}

}  // namespace
}  // namespace tensorcall::core
