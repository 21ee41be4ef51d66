// The parts of the call engine that need no connection.
#include <atomic>
#include <future>
#include <latch>
#include <random>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "rpc/client/write_joining.h"
#include "rpc/flow/request_credit.h"
#include "rpc/message/failure.h"
#include "rpc/progress/scheduler.h"
#include "rpc/progress/task_queue.h"
#include "rpc/server/arrival_order.h"

namespace tensorcall::rpc {
namespace {

using detail::make_task;
using testing::ElementsAre;

TEST(Failures, ATimeoutOnThePeerSaysWhetherTheHandlerHadStarted) {
  for (const bool ran : {false, true}) {
    const Failure failure{.kind = Failure::Kind::expired, .ran = ran};
    EXPECT_THAT([&] { failure.raise("call"); },
                testing::Throws<TimeoutError>(testing::Property(&TimeoutError::may_have_run, ran)));
  }
}

TEST(Credit, AdmitsUpToTheWindowOfWhichOneRequestTakesThreeQuartersAtMost) {
  CreditAccount account(100);
  EXPECT_TRUE(account.admits(1000));
  account.spend(60);
  EXPECT_TRUE(account.admits(40));
  EXPECT_FALSE(account.admits(41));
  account.on_returned(60);
  account.spend(1000);
  EXPECT_TRUE(account.admits(25));
  EXPECT_FALSE(account.admits(26));
}

TEST(Credit, StaleAndExcessiveTotalsAreHarmless) {
  CreditAccount account(100);
  account.spend(100);
  EXPECT_TRUE(account.on_returned(30));
  EXPECT_FALSE(account.on_returned(30));
  EXPECT_FALSE(account.on_returned(10));
  account.on_returned(5000);
  EXPECT_TRUE(account.settled());
  account.spend(50);
  EXPECT_FALSE(account.admits(51));
}

TEST(Credit, AsksOnceForHalfTheWindowAtLeast) {
  CreditAccount account(100);
  for (int i = 0; i < 2; ++i) account.spend(50);
  EXPECT_EQ(account.ask_for(1), 50);
  EXPECT_EQ(account.ask_for(1), std::nullopt);
  account.on_returned(50);
  EXPECT_EQ(account.ask_for_all(), 100);
}

TEST(Credit, ABlockedCallerIsAlwaysAnswered) {
  std::mt19937 random(5);
  CreditAccount account(1000);
  CreditReturn callee;
  std::vector<std::uint64_t> running;
  for (int i = 0; i < 2000; ++i) {
    const std::uint64_t charge = 1 + random() % (random() % 10 == 0 ? 2000 : 200);
    while (!account.admits(charge)) {
      if (const auto total = account.ask_for(charge)) callee.on_asked(*total);
      for (; !callee.is_due(); running.pop_back()) {
        ASSERT_FALSE(running.empty()) << "stuck at request " << i;
        std::swap(running[random() % running.size()], running.back());
        callee.free(running.back());
      }
      ASSERT_TRUE(account.on_returned(callee.total()));
      callee.mark_told();
      EXPECT_FALSE(callee.has_news());
    }
    account.spend(charge);
    running.push_back(account.share(charge));
  }
}

TEST(ArrivalOrder, KnowsWhichRequestsWereOvertaken) {
  ArrivalOrder order;
  for (const int id : {1, 4, 3}) order.record(id);
  EXPECT_FALSE(order.has_gap_before(2));
  EXPECT_TRUE(order.has_gap_before(3));
  order.record(2);
  EXPECT_FALSE(order.has_gap_before(5));
}

TEST(ArrivalOrder, RemembersACancellationThatHasOvertakenItsRequest) {
  ArrivalOrder order;
  order.record(2);
  for (const int id : {1, 2, 4}) order.on_cancellation(id);
  EXPECT_TRUE(order.record(1));
  EXPECT_FALSE(order.record(3));
  EXPECT_TRUE(order.record(4));
}

TEST(ArrivalOrder, RefusesRepeatsAndWildJumps) {
  ArrivalOrder order;
  order.record(2);
  for (const std::uint64_t id :
       {std::uint64_t{0}, std::uint64_t{2}, std::uint64_t{1} << 21, ~std::uint64_t{0}})
    EXPECT_THROW(order.record(id), SerializationError) << id;
}

// Returns how many of the calls would wait for another.
int wait_and_call(WriteJoining& joining, int results, int calls) {
  for (int i = 0; i != results; ++i) joining.on_reply();
  joining.on_wait_end();
  int joined = 0;
  for (int i = 0; i != calls; ++i) {
    joined += joining.expects_another() ? 1 : 0;
    joining.on_request(joining.expects_another());
  }
  return joined;
}

TEST(WriteJoining, HoldsAllButTheLastOfAPipelinesCalls) {
  WriteJoining joining;
  EXPECT_EQ(wait_and_call(joining, 8, 8), 7);
  EXPECT_EQ(wait_and_call(joining, 1, 8), 0);
  EXPECT_EQ(wait_and_call(joining, 8, 5), 5);
  // It has been wrong, and must see a whole round first.
  EXPECT_EQ(wait_and_call(joining, 8, 8), 0);
  EXPECT_EQ(wait_and_call(joining, 8, 8), 7);
}

TEST(TaskQueue, KeepsOrderAndFreesWhatIsLeft) {
  const auto order = std::make_shared<std::vector<int>>();
  {
    TaskQueue queue;
    const auto push = [&](int i) { queue.push(make_task([order, i] { order->push_back(i); })); };
    push(1);
    queue.pop()->run();
    EXPECT_TRUE(queue.empty());
    for (const int i : {2, 3, 4}) push(i);
    queue.pop()->run();
    queue.pop()->run();
    EXPECT_EQ(queue.size(), 1);
  }
  EXPECT_THAT(*order, ElementsAre(1, 2, 3));
  EXPECT_EQ(order.use_count(), 1);
}

// Declare it after all that its tasks use.
struct Running {
  explicit Running(int cap) : scheduler(std::make_shared<Scheduler>(std::make_shared<Poller>(), cap)) {
    scheduler->start();
  }
  ~Running() { scheduler->stop(); }

  void post(const std::function<void()>& task) const { scheduler->post(make_task(task)); }

  std::shared_ptr<Scheduler> scheduler;
};

TEST(Scheduler, StartsAThreadForEachTaskThatBlocks) {
  std::latch all_running(5);
  const Running running(4);
  for (int i = 0; i < 4; ++i) running.post([&] { all_running.arrive_and_wait(); });
  all_running.arrive_and_wait();
}

TEST(Scheduler, HoldsTasksBeyondTheCapButNotUrgentOnes) {
  std::latch full(2);
  std::latch release(1);
  std::latch done(5);
  std::atomic<int> started = 0;
  std::promise<void> urgent;
  const Running running(2);
  for (int i = 0; i < 5; ++i) {
    running.post([&] {
      if (++started <= 2) full.count_down();
      release.wait();
      done.count_down();
    });
  }
  full.wait();
  running.scheduler->post_urgent(make_task([&] { urgent.set_value(); }));
  urgent.get_future().wait();
  EXPECT_EQ(started, 2);
  EXPECT_EQ(running.scheduler->activity_if_idle(), std::nullopt);
  release.count_down();
  done.wait();
}

TEST(Scheduler, ATaskThatWaitsInTheLibraryDoesNotCount) {
  std::latch all_waiting(9);
  const Running running(1);
  for (int i = 0; i < 8; ++i) {
    running.post([&] {
      const Scheduler::Waiting outer;
      const Scheduler::Waiting nested;
      all_waiting.arrive_and_wait();
    });
  }
  all_waiting.arrive_and_wait();
}

TEST(Scheduler, RunsEveryTaskFromManyThreadsAndThenIsIdle) {
  std::atomic<int> count = 0;
  const Running running(3);
  {
    std::vector<std::jthread> posters(3);
    for (std::jthread& poster : posters) {
      poster = std::jthread([&] {
        for (int i = 0; i < 500; ++i)
          running.post([&] { count += running.scheduler->owns_current_thread(); });
      });
    }
  }
  while (!running.scheduler->activity_if_idle()) std::this_thread::yield();
  EXPECT_EQ(count, 1500);
  EXPECT_EQ(running.scheduler->activity_if_idle(), 1500);
  EXPECT_FALSE(running.scheduler->owns_current_thread());
}

TEST(Scheduler, StopRunsWhatIsQueuedAndLaterTasksRunInPlace) {
  std::atomic<int> count = 0;
  const Running running(1);
  for (int i = 0; i < 100; ++i) running.post([&] { running.post([&] { ++count; }); });
  running.scheduler->stop();
  EXPECT_EQ(count, 100);
  running.post([&] { ++count; });
  EXPECT_EQ(count, 101);
}

TEST(Scheduler, StopRunsUrgentTasksToo) {
  for (int round = 0; round < 50; ++round) {
    std::atomic<bool> ran = false;
    const Running running(1);
    running.scheduler->post_urgent(make_task([&] { ran = true; }));
    running.scheduler->stop();
    EXPECT_TRUE(ran);
  }
}

TEST(Scheduler, ATaskMayStopItsOwnScheduler) {
  // The task's thread is not joined, so it shares the promise.
  const auto stopped = std::make_shared<std::promise<void>>();
  const std::future<void> done = stopped->get_future();
  const Running running(1);
  running.post([scheduler = running.scheduler, stopped] {
    scheduler->stop();
    stopped->set_value();
  });
  done.wait();
}

}  // namespace
}  // namespace tensorcall::rpc
