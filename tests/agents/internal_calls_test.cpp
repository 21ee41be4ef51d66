// The library's own calls, while the user's handlers hold every place and all of the credit.

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using testing::ElementsAre;

class InternalCalls : public OnEachTransport {
 protected:
  static constexpr int kHandlers = 2;

  // Fills the backlog too.
  void clog(int from, int to) {
    const Tensor argument = pattern(4096);
    do {
      calls_.push_back(group_[from].with_options({.timeout = kNoTimeout}).call_async(to, "block", argument));
    } while (!calls_.back().ready());
    EXPECT_THROW(calls_.back().get(), OverloadedError);
    calls_.pop_back();
  }

  void clog_both_ways() {
    for (const int rank : {0, 1}) {
      group_[rank].serve("block", [this](const Tensor& /*argument*/) { gate_.pass(); });
      group_[1 - rank].call(rank, "echo", 0);
    }
    clog(0, 1);
    clog(1, 0);
    ASSERT_TRUE(gate_.await_arrivals(2 * kHandlers));
  }

  void TearDown() override {
    gate_.open();
    for (Future<>& call : calls_) call.get();
  }

  Gate gate_;
  Cluster group_{2, GetParam(), [](Options& options) {
                   options.max_running_handlers = kHandlers;
                   options.credit_bytes = options.backlog_bytes = 128 << 10;
                 }};
  std::vector<Future<>> calls_;
};
RUN_ON_EACH_TRANSPORT(InternalCalls);

TEST_P(InternalCalls, CollectivesGoOn) {
  clog_both_ways();
  in_parallel(2, [&](int rank) {
    for (int round = 0; round != 100; ++round) group_[rank].barrier();
    EXPECT_TRUE(has_pattern(group_[rank].broadcast(pattern(kLarge, rank), 1), kLarge, 1));
    EXPECT_THAT(group_[rank].all_gather(rank), ElementsAre(0, 1));
  });
  EXPECT_EQ(gate_.arrivals(), 2 * kHandlers);
}

TEST_P(InternalCalls, AnOwnerHearsThatAReferenceHasGone) {
  std::optional reference = group_[0].remote(1, "echo", 5);
  EXPECT_EQ(group_[0].fetch<int>(*reference), 5);
  clog_both_ways();
  EXPECT_EQ(group_[1].stats().kept_values, 1);
  reference.reset();
  EXPECT_TRUE(eventually([&] { return group_[1].stats().kept_values == 0; }));
  EXPECT_EQ(gate_.arrivals(), 2 * kHandlers);
}

}  // namespace
}  // namespace tensorcall::test
