// Who owns a connection, and for how long it spins. The tests supply the time.
#include <latch>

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
    connection_.emplace(std::make_shared<Poller>(), std::weak_ptr<Pollable>(),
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
  ConnectionSleep sleep;
  Ownership::Caller caller{result, sleep};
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

TEST_F(Owners, ACallerThatBlocksKeepsItsRunButNotTheTick) {
  call_every(10us, 3 * kTick);
  ownership.take(caller);
  ownership.suspend_lease();
  EXPECT_TRUE(ownership.on_tick(now + kUnattended));
  call_every(kTick / 2, kTick / 2);
  EXPECT_FALSE(is_armed());
  ownership.take(caller);
  EXPECT_FALSE(ownership.on_tick(now + kTick));
}

TEST(Tick, IsTakenEarlyOnlyWhileItRunsAndOnceAtATime) {
  Poller poller;
  EXPECT_FALSE(poller.takes_tick(core::after(1h)));
  const core::Time start = core::Clock::now();
  poller.start_ticking();
  EXPECT_FALSE(poller.takes_tick(start));
  std::this_thread::sleep_for(kTick);
  const core::Time later = core::Clock::now();
  EXPECT_TRUE(poller.takes_tick(later));
  EXPECT_FALSE(poller.takes_tick(later));
  EXPECT_EQ(poller.wait(60s).kind, Poller::Event::Kind::tick);
}

// Always has traffic.
class Busy final : public Pollable {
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

// Posts a few numbered tasks at each poll, as a link with a busy caller does.
class Requests final : public Pollable {
 public:
  Requests(int max_running, std::function<void(int)> handler)
      : scheduler_(std::make_shared<Scheduler>(poller_, max_running)), handler_(std::move(handler)) {}

  static std::shared_ptr<Requests> start(int max_running, std::function<void(int)> handler) {
    auto requests = std::make_shared<Requests>(max_running, std::move(handler));
    requests->scheduler().start();
    requests->poller_->wake(requests->token_ = requests->poller_->add(requests));
    return requests;
  }
  Scheduler& scheduler() const { return *scheduler_; }
  // Returns how many it has posted.
  int stop() {
    const std::lock_guard lock(mutex_);
    is_over_ = true;
    return posted_;
  }

  Found poll(Cause /*cause*/) noexcept override {
    const std::lock_guard lock(mutex_);
    if (is_over_ || posted_ - ended_ > 100) return Found::nothing;
    for (int i = 0; i != 4; ++i) {
      scheduler_->post(detail::make_task([this, number = posted_++] {
        handler_(number);
        if (++ended_ % 4 == 0 && !is_owned_) poller_->wake(token_);
      }));
    }
    return Found::requests;
  }
  bool acquire(bool /*is_spinning*/) noexcept override { return !is_owned_.exchange(true); }
  void release(bool /*was_silent*/) noexcept override {
    is_owned_ = false;
    poller_->wake(token_);
  }
  Duration spin_budget() const noexcept override { return 10ms; }

 private:
  const std::shared_ptr<Poller> poller_ = std::make_shared<Poller>();
  const std::shared_ptr<Scheduler> scheduler_;
  const std::function<void(int)> handler_;
  std::atomic<Poller::Token> token_ = 0;
  std::atomic<bool> is_owned_ = false;
  std::atomic<int> ended_ = 0;
  std::mutex mutex_;
  int posted_ = 0;
  bool is_over_ = false;
};

template <class Condition>
bool comes_true(Condition condition) {
  for (const core::Time deadline = core::after(30s); core::Clock::now() < deadline;) {
    if (condition()) return true;
    std::this_thread::sleep_for(100us);
  }
  return false;
}

TEST(KeptPlace, KeepsTheOrderYieldsToOtherTasksAndCountsItsOwn) {
  std::atomic<int> next = 0;
  std::atomic<int> out_of_order = 0;
  const auto requests = Requests::start(1, [&](int number) { out_of_order += next++ != number ? 1 : 0; });
  constexpr int kOthers = 20;
  std::atomic<int> others = 0;
  for (int i = 1; i <= kOthers; ++i) {
    EXPECT_TRUE(comes_true([&] { return next > 1000 * i; }));
    requests->scheduler().post(detail::make_task([&] { ++others; }));
    EXPECT_TRUE(comes_true([&] { return others == i; }));
  }
  const int posted = requests->stop();
  std::optional<std::uint64_t> activity;
  EXPECT_TRUE(comes_true([&] { return (activity = requests->scheduler().activity_if_idle()).has_value(); }));
  EXPECT_EQ(activity, posted + kOthers);
  requests->scheduler().stop();
  EXPECT_EQ(out_of_order, 0);
}

TEST(KeptPlace, TasksThatWereReadWithOneThatBlocksRunWithoutIt) {
  constexpr int kEvery = 4000;
  std::atomic<int> latest_follower = 0;
  std::atomic<int> unblocked = 0;
  const auto requests = Requests::start(8, [&](int number) {
    if (number % kEvery == 1) {
      int latest = latest_follower;
      while (latest < number && !latest_follower.compare_exchange_weak(latest, number)) {
      }
    }
    if (number % kEvery != 0) return;
    EXPECT_TRUE(comes_true([&] { return latest_follower > number; }));
    ++unblocked;
  });
  EXPECT_TRUE(comes_true([&] { return unblocked >= 10; }));
  requests->stop();
  EXPECT_TRUE(comes_true([&] { return requests->scheduler().activity_if_idle().has_value(); }));
  requests->scheduler().stop();
}

// Nobody can spin on it. It has a slow request at each wake-up, until a worker that has served some sleeps on
// it.
class Sleepy final : public Pollable {
 public:
  Sleepy(Poller& poller, Scheduler& scheduler, std::latch& gate)
      : poller_(poller), scheduler_(scheduler), gate_(gate) {}

  Found poll(Cause /*cause*/) noexcept override {
    ++posted;
    scheduler_.post(detail::make_task([] { std::this_thread::sleep_for(200us); }));
    return Found::requests;
  }
  bool acquire(bool /*is_spinning*/) noexcept override {
    poller_.wake(token);
    return false;
  }
  Found sleep_on(ConnectionSleep& /*sleep*/, core::Time /*until*/, bool& /*is_acquired*/) noexcept override {
    if (posted < 20) return poll(Cause::woken);
    is_slept_on = true;
    gate_.wait();
    return Found::nothing;
  }

  std::atomic<Poller::Token> token = 0;
  std::atomic<int> posted = 0;
  std::atomic<bool> is_slept_on = false;

 private:
  Poller& poller_;
  Scheduler& scheduler_;
  std::latch& gate_;
};

class Residents : public testing::Test {
 protected:
  static constexpr int kPlaces = 24;

  void SetUp() override {
    // That allows one spinner, on any machine.
    scheduler->expect_shared_lock();
    scheduler->start();
    for (auto& source : sources) {
      source = std::make_shared<Sleepy>(*poller, *scheduler, gate);
      poller->wake(source->token = poller->add(source));
    }
  }
  void TearDown() override { scheduler->stop(); }

  bool are_all_asleep() const {
    return std::ranges::all_of(sources, [](const auto& source) { return source->is_slept_on.load(); });
  }

  std::vector<std::shared_ptr<Sleepy>> sources{4};
  std::latch gate{1};
  std::atomic<int> started = 0;
  const std::shared_ptr<Poller> poller = std::make_shared<Poller>();
  const std::shared_ptr<Scheduler> scheduler = std::make_shared<Scheduler>(poller, kPlaces);
};

TEST_F(Residents, AreNoRunningHandlersAndTheirTasksAreCounted) {
  EXPECT_TRUE(comes_true([&] {
    AgentStats stats;
    scheduler->add_to(stats);
    return stats.running_handlers == 0 && are_all_asleep();
  }));
  gate.count_down();
  std::optional<std::uint64_t> activity;
  EXPECT_TRUE(comes_true([&] { return (activity = scheduler->activity_if_idle()).has_value(); }));
  int posted = 0;
  for (const auto& source : sources) posted += source->posted;
  EXPECT_EQ(activity, posted);
}

TEST_F(Residents, LoseTheirPlacesInTheirSleepToTasksThatWantThem) {
  EXPECT_TRUE(comes_true([&] { return are_all_asleep(); }));
  for (int i = 0; i != kPlaces + 1; ++i) {
    scheduler->post(detail::make_task([&] {
      ++started;
      gate.wait();
    }));
  }
  EXPECT_TRUE(comes_true([&] { return started >= kPlaces; }));
  EXPECT_EQ(scheduler->exhausted_places(), kPlaces);
  gate.count_down();
  EXPECT_TRUE(comes_true([&] { return scheduler->activity_if_idle().has_value(); }));
  EXPECT_EQ(started, kPlaces + 1);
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
