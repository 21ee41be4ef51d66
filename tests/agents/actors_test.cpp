#include <thread>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

class Account {
 public:
  explicit Account(int balance) : balance_(balance) {
    if (balance < 0) throw std::invalid_argument("overdrawn");
  }
  Account(const Account&) = delete;
  Account& operator=(const Account&) = delete;
  virtual ~Account() = default;

  // It loses an update unless calls take turns.
  void add(int amount) {
    const int before = balance_;
    std::this_thread::yield();
    balance_ = before + amount;
  }
  void subtract(int amount) { add(-amount); }
  virtual int get() const noexcept { return balance_; }
  void note(int number, const std::string& /*ballast*/) { notes_.push_back(number); }
  void also_note(int number) { notes_.push_back(number); }
  const std::vector<int>& notes() const { return notes_; }
  void withdraw_later(Responder<int> responder) { waiting_ = std::move(responder); }
  void pay_out() { waiting_.reply(balance_); }

 private:
  int balance_;
  std::vector<int> notes_;
  Responder<int> waiting_;
};

struct Savings final : Account {
  using Account::Account;
  int get() const noexcept override { return 2 * Account::get(); }
};

constexpr Method<&Account::add> kAdd{"add"};
constexpr Method<&Account::subtract> kSubtract{"subtract"};
constexpr Method<&Account::get> kGet{"get"};
constexpr Method<&Account::note> kNote{"note"};
constexpr Method<&Account::also_note> kAlsoNote{"also_note"};
constexpr Method<&Account::notes> kNotes{"notes"};
constexpr Method<&Account::withdraw_later> kWithdrawLater{"withdraw_later"};
constexpr Method<&Account::pay_out> kPayOut{"pay_out"};

void serve_accounts(Agent& agent) {
  agent.serve_class<Account(int)>("Account", {}, kAdd, kSubtract, kGet, kNote, kAlsoNote, kNotes,
                                  kWithdrawLater, kPayOut);
}

// Its methods do whatever the test says. ThreadSanitizer cannot see the order that shared memory gives.
struct Puppet {
  template <class Result>
  class Script {
   public:
    void set(std::function<Result()> function) {
      const std::lock_guard lock(mutex_);
      function_ = std::move(function);
    }
    std::function<Result()> get() {
      const std::lock_guard lock(mutex_);
      return function_;
    }

   private:
    std::mutex mutex_;
    std::function<Result()> function_;
  };

  void run() const { action.get()(); }
  Future<void> run_later() const { return later.get()(); }

  static inline Script<void> action;
  static inline Script<Future<void>> later;
};

constexpr Method<&Puppet::run> kRun{"run"};
constexpr Method<&Puppet::run_later> kRunLater{"run_later"};

template <class T, class M, class... Args>
concept CanCall = requires(Agent& agent, Actor<T> actor, M method, Args... args) {
  agent.call(actor, method, args...);
};
static_assert(CanCall<Savings, Method<&Account::get>> && !CanCall<Puppet, Method<&Account::get>>);

using Actors = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Actors);

// 200 of each, from each of two members.
void add_beside_subtract(Cluster& group, const Value& account) {
  group[1].serve("spend", [&](const Reference& reference) {
    for (int i = 0; i < 200; ++i) group[1].call(reference, "subtract", 1);
  });
  auto spent = group[0].call_async<void>(1, "spend", account);
  std::vector<Future<>> added(200);
  for (Future<>& each : added) each = group[0].call_async(account.as<Reference>(), "add", 1);
  for (Future<>& each : added) each.get();
  spent.get();
}

TEST_P(Actors, DifferentMethodsOfOneObjectTakeTurns) {
  Cluster group(3, GetParam());
  serve_accounts(group[2]);
  const auto account = group[0].create<Account>(2, "Account", 7);
  add_beside_subtract(group, Value::from(account));
  EXPECT_EQ(group[0].call(account, kGet), 7);
}

TEST_P(Actors, SoDoSerialFunctionsThatAreServedAlone) {
  Cluster group(3, GetParam());
  group[2].serve("make", [] { return Object<Account>::make(7); });
  group[2].serve("add", [](const Object<Account>& self, int n) { self->add(n); }, {.serial = true});
  group[2].serve("subtract", [](const Object<Account>& self, int n) { self->subtract(n); }, {.serial = true});
  group[2].serve("get", [](const Object<Account>& self) { return self->get(); });
  const Reference account = group[0].remote(2, "make");
  add_beside_subtract(group, account);
  EXPECT_EQ(group[0].call<int>(account, "get"), 7);
}

TEST_P(Actors, FunctionsThatNameOneTurnRunOneAtATimeAndInOrder) {
  std::vector<int> seen;
  Cluster group(2, GetParam(), [](Options& options) { options.credit_bytes = 16 << 10; });
  group[1].serve("large", [&](int number, const std::string&) { seen.push_back(number); }, {.turn = "log"});
  group[1].serve("small", [&](int number) { seen.push_back(number); }, {.turn = "log"});
  group[1].serve("read", [&] { return seen; }, {.turn = "log"});
  std::vector<int> sent;
  for (int i = 0; i < 200; ++i) {
    i % 10 == 9 ? group[0].send(1, "small", i) : group[0].send(1, "large", i, std::string(5000, 'x'));
    sent.push_back(i);
  }
  EXPECT_EQ(group[0].call<std::vector<int>>(1, "read"), sent);
}

TEST_P(Actors, ASendersCallsKeepTheirOrderThroughTheBacklog) {
  Cluster group(2, GetParam(), [](Options& options) { options.credit_bytes = 16 << 10; });
  serve_accounts(group[1]);
  const auto account = group[0].create<Account>(1, "Account", 0);
  std::vector<int> sent;
  for (int i = 0; i < 200; ++i) {
    i % 10 == 9 ? group[0].send(account, kAlsoNote, i)
                : group[0].send(account, kNote, i, std::string(i == 50 ? 1 << 22 : 5000, 'x'));
    sent.push_back(i);
  }
  EXPECT_EQ(group[0].call(account, kNotes), sent);
}

TEST_P(Actors, DifferentObjectsRunAtOnceEvenWhenOneHoldsAllTheCredit) {
  Gate gate;
  Cluster group(2, GetParam(), [](Options& options) { options.credit_bytes = 4 << 10; });
  Puppet::action.set([&] { gate.pass(); });
  group[1].serve_class<Puppet>("Puppet", {}, kRun);
  const auto first = group[0].create<Puppet>(1, "Puppet");
  const auto second = group[0].create<Puppet>(1, "Puppet");
  for (int i = 0; i < 20; ++i) group[0].send(first, kRun);
  group[0].send(second, kRun);
  EXPECT_TRUE(gate.await_arrivals(2));
  EXPECT_EQ(gate.arrivals(), 2);
  gate.open();
}

TEST_P(Actors, AConcurrentClassTakesNoTurns) {
  Gate gate;
  Cluster group(2, GetParam());
  Puppet::action.set([&] { gate.pass(); });
  group[1].serve_class<Puppet>("Puppet", {.concurrent = true}, kRun);
  const auto puppet = group[0].create<Puppet>(1, "Puppet");
  for (int i = 0; i < 3; ++i) group[0].send(puppet, kRun);
  EXPECT_TRUE(gate.await_arrivals(3));
  gate.open();
}

TEST_P(Actors, ACoroutineKeepsTheTurnAndAResponderDoesNot) {
  Gate gate;
  std::atomic<int> runs = 0;
  Cluster group(2, GetParam());
  serve_accounts(group[1]);
  const auto account = group[0].create<Account>(1, "Account", 5);
  Future<int> withdrawn = group[0].call_async(account, kWithdrawLater);
  group[0].call(account, kPayOut);
  EXPECT_EQ(withdrawn.get(), 5);

  group[0].serve("wait", [&] { gate.pass(); });
  Puppet::later.set([&] { return group[1].call_async<void>(0, "wait"); });
  Puppet::action.set([&] { ++runs; });
  group[1].serve_class<Puppet>("Puppet", {}, kRun, kRunLater);
  const auto puppet = group[0].create<Puppet>(1, "Puppet");
  group[0].send(puppet, kRunLater);
  auto next = group[0].call_async(puppet, kRun);
  ASSERT_TRUE(gate.await_arrivals(1));
  EXPECT_FALSE(next.wait(kBrief));
  gate.open();
  next.get();
  EXPECT_EQ(runs, 1);
}

TEST_P(Actors, ABlockingChainOfCallsMayComeBackToItsObject) {
  std::atomic<int> depth = 0;
  Cluster group(2, GetParam());
  group[1].serve_class<Puppet>("Puppet", {}, kRun);
  const auto puppet = group[0].create<Puppet>(1, "Puppet");
  group[0].serve("call_back", [&] { group[0].call(puppet, kRun); });
  Puppet::action.set([&] {
    if (++depth < 3) group[1].call(0, "call_back");
  });
  auto first = group[0].call_async(puppet, kRun);
  group[0].call(puppet, kRun);
  first.get();
  EXPECT_EQ(depth, 4);
}

TEST_P(Actors, SoItMayWhenItsSendersEarlierCallsWaitForCredit) {
  Gate gate;
  std::atomic<int> runs = 0;
  Cluster group(2, GetParam(), [](Options& options) { options.credit_bytes = 4 << 10; });
  group[1].serve_class<Puppet>("Puppet", {}, kRun);
  const auto puppet = group[0].create<Puppet>(1, "Puppet");
  group[0].serve("call_back", [&] { group[0].call(puppet, kRun); });
  Puppet::action.set([&] {
    if (++runs != 1) return;
    gate.pass();
    group[1].call(0, "call_back");
  });
  auto first = group[0].with_options({.timeout = kWaitLimit}).call_async(puppet, kRun);
  for (int i = 0; i < 20; ++i) group[0].send(puppet, kRun);
  EXPECT_GT(group[0].stats(1).backlog_calls, 0);
  gate.open();
  first.get();
  group[0].call(puppet, kRun);
  EXPECT_EQ(runs, 23);
}

struct Counter {
  int next() { return ++count; }
  Generator<int> numbers(Actor<void> self, int last) const {
    for (int number = 0; number != last;) co_yield number = owner.load()->call<int>(self, "next");
  }

  int count = 0;
  static inline std::atomic<Agent*> owner;
};

TEST_P(Actors, AGeneratorMayCallItsObjectAfterItHasPaused) {
  Cluster group(2, GetParam());
  Counter::owner = &group[1];
  group[1].serve_class<Counter>("Counter", {}, Method<&Counter::next>{"next"},
                                Method<&Counter::numbers>{"numbers"});
  const auto counter = group[0].create(1, "Counter");
  Stream<int> numbers = group[0].stream<int>(counter, "numbers", counter, 40);
  // It pauses when it is 16 items ahead.
  ASSERT_TRUE(eventually([&] {
    const AgentStats stats = group[1].stats();
    const auto next = stats.functions.find("next");
    return next != stats.functions.end() && next->second.served.calls == 16 &&
           stats.running_handlers + stats.waiting_handlers == 0;
  }));
  int expected = 0;
  for (const int number : numbers) EXPECT_EQ(number, ++expected);
  EXPECT_EQ(expected, 40);
}

TEST_P(Actors, ClassesShareANameAndOnlyServedMethodsAreReached) {
  Cluster group(2, GetParam());
  serve_accounts(group[1]);
  group[1].serve_class<Savings(int)>("Savings", {}, kGet);
  const auto savings = group[0].create<Savings>(1, "Savings", 4);
  EXPECT_EQ(group[0].call(savings, kGet), 8);
  EXPECT_EQ(group[0].call<int>(group[0].create(1, "Account", 4), "get"), 4);
  EXPECT_NOT_RUN(UnknownFunctionError, "Savings has no served method", group[0].call(savings, kAdd, 1));
  EXPECT_NOT_RUN(UnknownFunctionError, "Savings has no served method", group[0].call(savings, "echo"));
  EXPECT_NOT_RUN(UnknownFunctionError, "It is a method", group[0].call(1, "get"));
  EXPECT_FAILS(UsageError, "served already", group[1].serve_class<Savings(int)>("Other", {}, kGet));
}

TEST_P(Actors, EveryCallFailsAsTheConstructorDid) {
  Cluster group(2, GetParam());
  serve_accounts(group[1]);
  const auto account = group[0].create<Account>(1, "Account", -1);
  for (int i = 0; i < 2; ++i) EXPECT_FAILS(RemoteError, "overdrawn", group[0].call(account, kGet));
}

TEST_P(Actors, CallAllReachesPeersAndActorsOrNobody) {
  Cluster group(3, GetParam());
  for (Future<Tensor>& each : group[0].call_all<Tensor>({1, "worker2"}, "echo", pattern(100'000, 3)))
    EXPECT_TRUE(has_pattern(each.get(), 100'000, 3));
  std::vector<Actor<Account>> accounts;
  for (const int rank : {1, 2}) {
    serve_accounts(group[rank]);
    accounts.push_back(group[0].create<Account>(rank, "Account", rank));
  }
  EXPECT_FAILS(UsageError, "no rank 9", group[0].call_all({accounts[0], 9}, "add", 100));
  group[0].call_all(accounts, "add", 10);
  EXPECT_EQ(group[0].call(accounts[0], kGet), 11);
  EXPECT_EQ(group[0].call(accounts[1], kGet), 12);
}

TEST_P(Actors, ACallThatNeedsTwoBusyTurnsGetsThem) {
  std::atomic<bool> is_done = false;
  Cluster group(3, GetParam());
  const auto work = [](const Value&) { std::this_thread::sleep_for(200us); };
  group[0].serve("left", work, {.serial = true});
  group[0].serve("right", work, {.serial = true});
  const Reference one = group[0].keep(1);
  group[0].serve("one", [&] { return Reference(one); });
  in_parallel(5, [&](int role) {
    Agent& agent = group[role % 2 + 1];
    const auto own = agent.call<Reference>(0, "one");
    while (role != 4 && !is_done) role % 2 == 0 ? agent.call(own, "left") : agent.call(0, "right", 2);
    if (role != 4) return;
    for (int i = 0; i < 5; ++i)
      EXPECT_NO_THROW(group[0].with_options({.timeout = kWaitLimit}).call(one, "right"));
    is_done = true;
  });
}

}  // namespace
}  // namespace tensorcall::test
