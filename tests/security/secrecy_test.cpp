// What the wire and the logs give away, with and without TLS.

#include <filesystem>

#include "tests/core/child.h"
#include "tests/security/wire.h"

namespace tensorcall::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::Not;

constexpr const char* kPayload = "the weights of the unreleased model";
constexpr const char* kFunction = "a_telling_function";
constexpr const char* kName = "a-telling-name";

void use_tls(Options& options) { options.tls = true; }

// A function's name travels as its FNV-1a hash, which is as telling.
std::string id_on_the_wire(std::string_view function) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : function) hash = (hash ^ byte) * 0x100000001b3;
  return {reinterpret_cast<const char*>(&hash), sizeof hash};
}

// A record starts with its type, the version 3.x and a 16-bit length.
bool is_all_tls(std::string_view bytes) {
  while (bytes.size() >= 5 && (bytes[0] == 22 || bytes[0] == 23) && bytes[1] == 3) {
    const std::size_t size =
        5 + static_cast<std::uint8_t>(bytes[3]) * 256 + static_cast<std::uint8_t>(bytes[4]);
    bytes.remove_prefix(std::min(size, bytes.size()));
  }
  return bytes.empty();
}

class Eavesdropper : public testing::TestWithParam<std::string> {
 protected:
  ~Eavesdropper() override { fs::remove(file_); }

  void run_group(bool tls) {
    const auto store = GetParam() == "store" ? std::make_shared<Noticeboard>() : nullptr;
    Cluster group(3, "tcp", [&](Options& options) {
      options.tls = tls;
      options.name = kName + std::to_string(options.rank);
      options.network_interface = "lo";
      options.store = store;
      if (GetParam() == "file") options.rendezvous_file = file_;
    });
    for (int rank = 0; rank < 3; ++rank)
      group[rank].serve(kFunction, [](const std::string& text) { return text; });
    for (int rank = 0; rank < 3; ++rank)
      EXPECT_EQ(group[rank].call<std::string>((rank + 1) % 3, kFunction, kPayload), kPayload);
    EXPECT_TRUE(has_pattern(group[1].call<Tensor>(2, "echo", pattern(100'000)), 100'000));
  }

  const fs::path file_ = fs::temp_directory_path() / ("tensorcall-test-" + core::random_hex(8));
  const Wiretap tap_;
  const std::string floats_{reinterpret_cast<const char*>(pattern(8).data()), 32};
};

INSTANTIATE_TEST_SUITE_P(, Eavesdropper, testing::Values("address", "store", "file"),
                         [](const auto& rendezvous) { return rendezvous.param; });

TEST_P(Eavesdropper, ReadsAllButTheTokenWithoutTls) {
  run_group(false);
  EXPECT_TRUE(tap_.saw(kPayload) && tap_.saw(floats_) && tap_.saw(kName) &&
              tap_.saw(id_on_the_wire(kFunction)));
  EXPECT_FALSE(tap_.saw(options_for(0, 1, Port()).token));
}

TEST_P(Eavesdropper, ReadsNothingUnderTls) {
  run_group(true);
  for (const std::string& secret :
       {std::string(kPayload), floats_, std::string(kName), std::string(kFunction), id_on_the_wire(kFunction),
        options_for(0, 1, Port()).token}) {
    EXPECT_FALSE(tap_.saw(secret)) << secret;
  }
  // Two control connections, and three for calls.
  EXPECT_GE(tap_.recordings().size(), 5);
  for (const Wiretap::Recording& recording : tap_.recordings()) {
    for (const std::string_view bytes : recording) {
      if (bytes.empty()) continue;
      EXPECT_EQ(greeting_in(bytes).proof, "");
      EXPECT_TRUE(is_all_tls(bytes.substr(size_of_frame(bytes))));
    }
  }
}

TEST(Tls, AFlippedBitEndsTheConnectionAndTheNextCallWorks) {
  for (const Relay::From victim : {Relay::dialer, Relay::acceptor}) {
    std::atomic<bool> armed = false;
    std::atomic<int> runs = 0;
    const Wiretap tap([&](Relay::From from, std::size_t, std::string& bytes) {
      if (from == victim && bytes.size() > 2000 && armed.exchange(false)) bytes[1000] ^= 1;
    });
    Cluster group(2, "tcp", use_tls);
    group[0].serve("count", [&](const std::string& text) { return ++runs, text; });
    const std::string text(2000, 'x');
    EXPECT_EQ(group[1].call<std::string>(0, "count", text), text);
    armed = true;
    EXPECT_FAILS(PeerLostError, "TLS: ", group[1].call(0, "count", text));
    EXPECT_EQ(group[1].call<std::string>(0, "count", text), text);
    EXPECT_EQ(runs, victim == Relay::dialer ? 2 : 3);
  }
}

TEST(Tls, OnOneSideOnlyIsExplainedToBothAndProvesNothingInTheClear) {
  for (const bool first_uses_it : {false, true}) {
    const Port port;
    const Wiretap tap;
    Log log;
    auto first = start(log.of(with_tls(options_for(0, 2, port), first_uses_it), LogLevel::warning));
    EXPECT_FAILS(JoinError, "TENSORCALL_TLS", take_part(with_tls(options_for(1, 2, port), !first_uses_it)));
    EXPECT_TRUE(log.gets("TENSORCALL_TLS"));
    const std::string answer = tap.recordings().at(0)[Relay::dialer];
    EXPECT_EQ(answer.size(), size_of_frame(answer));
    EXPECT_EQ(greeting_in(answer).proof, "");
    take_part(with_tls(options_for(1, 2, port), first_uses_it));
    first.get();
  }
}

TEST(Tls, LeavesSharedMemoryAsItIs) {
  Cluster group(2, "shm", use_tls);
  EXPECT_TRUE(has_pattern(group[0].call<Tensor>(1, "echo", pattern(100'000)), 100'000));
  EXPECT_EQ(group[0].stats(1).transport, "shm");
}

TEST(Tls, GoesOnAfterAForkAndLeavesTheChildNoSocket) {
  const int before = count_sockets();
  Job job(2, "tcp", use_tls, {{"TENSORCALL_TLS", "1"}});
  EXPECT_EQ(job.agent.call<int>(1, "echo", 1), 1);
  // The job's port, and the child's line to its parent.
  EXPECT_TRUE(Child([&](Child&) { EXPECT_EQ(count_sockets(), before + 2); }).wait());
  EXPECT_TRUE(has_pattern(job.agent.call<Tensor>(1, "echo", pattern(kLarge)), kLarge));
}

class Tokens : public testing::TestWithParam<bool> {
 protected:
  static constexpr const char* kCommonPart = "8e1f0c-secret";

  Options options(int rank, int world_size = 2) {
    Options options = log_.of(with_tls(options_for(rank, world_size, port_), GetParam()));
    options.token = std::string(kCommonPart) + " of the group";
    options.transports = {"shm", "tcp"};
    return options;
  }

  void expect_failure(const std::string& words, const std::function<void()>& action) {
    try {
      action();
      ADD_FAILURE() << "no error says " << words;
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::AllOf(HasSubstr(words), Not(HasSubstr(kCommonPart))));
    }
  }

  const Port port_;
  const Wiretap tap_;
  Log log_;
};

INSTANTIATE_TEST_SUITE_P(, Tokens, testing::Bool(),
                         [](const auto& tls) { return tls.param ? "tls" : "plain"; });

TEST_P(Tokens, ReachNoLogErrorStatisticOrWire) {
  const auto expect_refusal = [&](const char* words, const std::function<void(Options&)>& spoil) {
    Options own = options(1);
    spoil(own);
    expect_failure(words, [&] { take_part(own); });
  };
  expect_refusal("not found", [](Options& own) { own.join_timeout = kBrief; });
  expect_refusal("RANK", [](Options& own) { own.rank = 7; });

  Options tcp_only = options(0);
  tcp_only.transports = {"tcp"};
  auto first = std::make_unique<Agent>(tcp_only);
  first->serve("throw", [] { throw std::runtime_error("no good"); });
  auto joined = std::async(std::launch::async, [&] { first->join(); });
  Socket::dial(port_.number()).send("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n");
  expect_refusal("TENSORCALL_TOKEN",
                 [](Options& own) { own.token = std::string(kCommonPart) + " of another"; });
  expect_refusal("TENSORCALL_TLS", [](Options& own) { own.tls = !GetParam(); });
  expect_refusal("not found", [](Options& own) { own.job_id = "another", own.join_timeout = kBrief; });

  Agent second(options(1));
  second.join();
  joined.get();
  expect_failure("no good", [&] { second.call(0, "throw"); });
  expect_failure("missing", [&] { second.call(0, "missing"); });
  EXPECT_THAT(second.stats(0).refusals,
              testing::ElementsAre(testing::Pair("shm", Not(HasSubstr(kCommonPart)))));
  first.reset();
  expect_failure("rank 0", [&] { second.call(0, "throw"); });

  EXPECT_TRUE(log_.gets("TENSORCALL_TOKEN") && log_.gets("not a tensorcall frame") &&
              log_.gets("connected to"));
  EXPECT_THAT(log_.text(), Not(HasSubstr(kCommonPart)));
  EXPECT_FALSE(tap_.saw(kCommonPart));
}

}  // namespace
}  // namespace tensorcall::test
