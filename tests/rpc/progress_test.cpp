// Who owns a connection, and for how long it spins. The tests supply the time.
#include <gtest/gtest.h>

#include "rpc/link/ownership.h"
#include "rpc/progress/run_time.h"
#include "rpc/progress/scheduler.h"
#include "rpc/progress/spin_policy.h"
#include "rpc/progress/timing.h"

namespace tensorcall::rpc {
namespace {

using namespace std::chrono_literals;

class Silent final : public Connection {
 public:
  explicit Silent(bool& is_armed) : is_armed_(is_armed) {}

  bool send(Frame& /*frame*/, bool /*more*/) override { return true; }
  bool flush(std::vector<Frame>& /*finished*/) override { return false; }
  Step receive(Frame& /*frame*/, const Intake& /*intake*/) override { return Step::idle; }
  void detach(std::uint64_t /*ticket*/) override {}
  Wakeup arm(const Waker& /*waker*/) override {
    is_armed_ = true;
    return {};
  }
  Wakeup disarm() override {
    is_armed_ = false;
    return {};
  }
  Traffic traffic() const override { return {}; }

 private:
  bool& is_armed_;
};

class Owners : public testing::Test {
 protected:
  Owners() {
    connection_.emplace(std::make_shared<Poller>(), std::weak_ptr<Source>(),
                        std::make_unique<Silent>(is_armed_));
  }

  bool is_armed() {
    ownership.settle(connection_);
    return is_armed_;
  }
  bool is_armed_as_a_request_is_written() {
    ownership.expect_reply(connection_);
    return is_armed_;
  }
  void call_every(Duration gap, Duration length) {
    for (const core::Time end = now + length; now < end;) {
      ownership.take(caller);
      ownership.release_or_lease(caller, now += gap, connection_.value());
    }
  }

  Ownership ownership;
  detail::Pending result;
  Ownership::Caller caller{result};
  core::Time now = core::Time() + 1h;

 private:
  bool is_armed_ = false;
  std::optional<PolledConnection> connection_;
};

TEST_F(Owners, AConnectionIsArmedExactlyWhileItHasNone) {
  EXPECT_TRUE(is_armed());
  EXPECT_TRUE(ownership.take_for_worker());
  EXPECT_FALSE(ownership.take_for_worker());
  ownership.take(caller);
  ownership.release_by_worker();
  EXPECT_FALSE(is_armed());
  ownership.release(caller);
  EXPECT_TRUE(is_armed());
}

TEST_F(Owners, AnEarlyReplyToABlockingCallWakesNoWorker) {
  EXPECT_TRUE(is_armed());
  EXPECT_FALSE(is_armed_as_a_request_is_written());
  // The call may have failed before it took the connection.
  EXPECT_TRUE(is_armed());
}

TEST_F(Owners, OnlyALongRunOfQuickCallsEarnsALease) {
  call_every(kTick, 100 * kTick);
  EXPECT_TRUE(is_armed());
  call_every(10us, kTick);
  EXPECT_TRUE(is_armed());
  call_every(10us, 2 * kTick);
  EXPECT_FALSE(is_armed());
}

TEST_F(Owners, TheTickTakesBackALeaseThatIsNotUsed) {
  call_every(10us, 3 * kTick);
  EXPECT_TRUE(ownership.on_tick(now + 10us));
  EXPECT_FALSE(is_armed());
  EXPECT_FALSE(ownership.on_tick(now + kUnattended));
  EXPECT_TRUE(is_armed());
}

TEST_F(Owners, OtherTrafficEndsALeaseAndItsRun) {
  call_every(10us, 3 * kTick);
  ownership.end_lease();
  call_every(10us, kTick);
  EXPECT_TRUE(is_armed());
}

// Always has traffic.
class Busy final : public Source {
 public:
  Found poll(Cause /*cause*/) noexcept override {
    ++polls;
    return is_over ? Found::nothing : Found::bulk;
  }
  bool acquire(bool /*is_spinning*/) noexcept override { return true; }
  Duration spin_budget() const noexcept override { return 1ms; }

  std::atomic<int> polls = 0;
  std::atomic<bool> is_over = false;
};

TEST(Scheduler, AlwaysLeavesAWorkerToThePoller) {
  const auto poller = std::make_shared<Poller>();
  const auto scheduler = std::make_shared<Scheduler>(poller, 1);
  scheduler->start();
  std::vector<std::shared_ptr<Busy>> sources(6);
  for (auto& source : sources) {
    poller->wake(poller->add(source = std::make_shared<Busy>()));
    const core::Time deadline = core::after(30s);
    while (source->polls < 10 && core::Clock::now() < deadline) std::this_thread::sleep_for(1ms);
    EXPECT_GE(source->polls, 10);
  }
  for (const auto& source : sources) source->is_over = true;
  scheduler->stop();
}

TEST(SpinBudget, HalvesAfterEachSleepAndIsRestoredByASuccess) {
  SpinBudget budget;
  budget.on_sleep();
  budget.on_sleep();
  EXPECT_EQ(budget.of(100us), 25us);
  budget.on_success();
  EXPECT_EQ(budget.of(100us), 100us);
}

TEST(SpinBudget, TriesOnlyNowAndThenOnceItHasComeToNothing) {
  SpinBudget budget;
  for (int i = 0; i < 10; ++i) budget.on_sleep();
  int spins = 0;
  for (int i = 0; i < 320; ++i) spins += budget.begin() ? 1 : 0;
  EXPECT_EQ(spins, 10);
}

TEST(RunTime, IsShortOnlyAfterManyShortRunsAndSurvivesOneLongOne) {
  RunTime time;
  time.record(true);
  EXPECT_FALSE(time.is_short());
  for (int i = 0; i < 100; ++i) time.record(true);
  time.record(false);
  EXPECT_TRUE(time.is_short());
  time.record(false);
  EXPECT_FALSE(time.is_short());
}

}  // namespace
}  // namespace tensorcall::rpc
