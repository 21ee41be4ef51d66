// A message that is held back because its stream has not reached it yet is still an ordinary call.

#include <thread>

#include "tests/cuda/team.h"

namespace tensorcall::test {
namespace {

class Held : public OnRoutes {
 protected:
  Held() { pair.warm_up(source); }

  // Ends the stall once the test is likely to be waiting for that.
  static std::jthread end_soon(Stall& stall) {
    return std::jthread([&stall] {
      std::this_thread::sleep_for(kBrief);
      stall.end();
    });
  }

  // With a temporary, the CPU tensor is a view of memory that faults once the statement has ended.
  Value beside_source(const Mapping& borrowed) const {
    fill(borrowed.view(), 5);
    return Value::list({source, borrowed.view()});
  }

  Pair pair{GetParam()};
  OnStream scope{Stream::side};
  Tensor source = pair.memory.upload(pattern(kSome));
};
RUN_ON_EACH_PATH(Held);

TEST_P(Held, ItTimesOutAndLaterCallsWork) {
  Stall stall;
  const Caller hasty = pair.agent().with_options({.timeout = kBrief});
  EXPECT_FAILS(TimeoutError, "'keep'", hasty.call(pair.peer, "keep", list_of(source)));
  EXPECT_FAILS(TimeoutError, "'keep'", hasty.call_async(pair.peer, "keep", list_of(source)).get());
  stall.end();
  EXPECT_TRUE(matches(pair.echo(source), pattern(kSome)));
  EXPECT_TRUE(pair.kept().empty());
}

TEST_P(Held, OtherCallsOvertakeIt) {
  Stall stall;
  Future<> held = pair.start("download", source);
  EXPECT_TRUE(matches(pair.echo(pattern(kChunk)), pattern(kChunk)));
  EXPECT_FALSE(held.ready());
  stall.end();
  EXPECT_TRUE(matches(held.get().as<Tensor>(), pattern(kSome)));
}

TEST_P(Held, ASerialFunctionStillRunsInTheSendersOrder) {
  Stall stall;
  Future<> first = pair.start("keep", list_of(source));
  Future<> second = pair.start("keep", list_of(pattern(kSome, 1)));
  EXPECT_FALSE(second.wait(kBrief));
  stall.end();
  const std::vector<Tensor> kept = pair.kept();
  ASSERT_EQ(kept.size(), 2);
  for (const int seed : {0, 1}) EXPECT_TRUE(matches(kept[seed], pattern(kSome, seed)));
}

TEST_P(Held, ASerialFunctionGoesOnOnceItHasTimedOut) {
  const Stall stall;
  Future<> first =
      pair.agent().with_options({.timeout = kBrief}).call_async(pair.peer, "keep", list_of(source));
  pair.keep(pattern(kSome, 1));
  EXPECT_THROW(first.get(), TimeoutError);
  EXPECT_EQ(pair.kept().size(), 1);
}

TEST_P(Held, CpuViewsBesideItMayGoWhenTheyUsuallyMay) {
  Stall stall;
  pair.start("keep", beside_source(Mapping(kSome)));
  pair.agent().send(pair.peer, "keep", beside_source(Mapping(kSome)));
  const Caller hasty = pair.agent().with_options({.timeout = kBrief});
  EXPECT_THROW(hasty.call(pair.peer, "drop", beside_source(Mapping(kSome))), TimeoutError);
  stall.end();
  const std::vector<Tensor> kept = pair.kept();
  ASSERT_EQ(kept.size(), 4);
  for (const int i : {0, 1, 2, 3}) EXPECT_TRUE(matches(kept[i], pattern(kSome, i % 2 * 5))) << i;
}

TEST_P(Held, ALargeCpuViewBesideItMayGoOnceASendHasReturned) {
  Stall stall;
  const std::jthread later = end_soon(stall);
  pair.agent().send(pair.peer, "keep", beside_source(Mapping(kChunk)));
  EXPECT_TRUE(matches(pair.kept().at(1), pattern(kChunk, 5)));
}

TEST_P(Held, ShutdownWaitsForIt) {
  Stall stall;
  Future<> call = pair.start("echo", source);
  const std::jthread later = end_soon(stall);
  pair.team.shutdown();
  ASSERT_TRUE(call.ready());
  EXPECT_TRUE(matches(call.get().as<Tensor>(), pattern(kSome)));
}

TEST_P(Held, DestroyingTheAgentFailsIt) {
  Stall stall;
  Future<> call = pair.start("echo", source);
  // Freeing GPU memory may wait for the stream.
  std::jthread later([&] {
    call.wait(5s);
    stall.end();
  });
  pair.team.destroy(0);
  pair.team.destroy(pair.peer);
  later.join();
  EXPECT_THROW(call.get(), PeerLostError);
}

}  // namespace
}  // namespace tensorcall::test
