// Forming a group: options, finding rank 0, the token, and the choice of transport.

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <filesystem>
#include <future>
#include <list>
#include <random>
#include <thread>

#include <tensorcall/transport.h>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

// Joins, checks that the next rank is of the same group, and shuts down.
void attend(const Options& options, int group = 0) {
  Agent agent(options);
  agent.serve("group", [group] { return group; });
  agent.join();
  EXPECT_EQ(agent.call<int>((agent.rank() + 1) % agent.world_size(), "group"), group);
  agent.shutdown(kWaitLimit);
}

// A MASTER_PORT, and the eight ports that derive from it.
struct Sequence {
  Sequence() {
    while (ports.size() < 9) {
      ports.emplace_back(ports.empty() ? 0 : ports.back().number() + 101);
      if (ports.back().number() == 0) ports.clear();
    }
  }
  void occupy(int count) const {
    for (auto port = ports.begin(); count-- > 0; ++port) port->occupy();
  }
  Options options(int rank, int world_size) const {
    Options options = options_for(rank, world_size, ports.front());
    options.master_port = std::exchange(options.rendezvous_port, 0);
    return options;
  }

  std::list<Port> ports;
};

// Where agents that have no token keep their file.
struct ConfigHome {
  ~ConfigHome() { fs::remove_all(path); }

  fs::path path = fs::temp_directory_path() / ("tensorcall-test-" + std::to_string(std::random_device()()));
  fs::path token = path / "tensorcall" / "token";
  ScopedVariables variables{Variables{{"XDG_CONFIG_HOME", path}}};
};

Options from_env(Variables variables) {
  for (const char* name : {"RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID",
                           "MASTER_ADDR", "MASTER_PORT", "TENSORCALL_JOB_ID", "TENSORCALL_TRANSPORTS"}) {
    variables.try_emplace(name);
  }
  const ScopedVariables scoped(variables);
  return Options::from_env();
}

TEST(Environment, IsReadAsUsersTypeIt) {
  const Options options = from_env({{"RANK", " 2\n"},
                                    {"WORLD_SIZE", "04"},
                                    {"MASTER_ADDR", "localhost "},
                                    {"MASTER_PORT", " "},
                                    {"TENSORCALL_TOKEN", "Secret\r\n"},
                                    {"TENSORCALL_TRANSPORTS", "TCP, shm,"},
                                    {"TENSORCALL_ELASTIC", "True "},
                                    {"TENSORCALL_DIAL_ONLY", "off"},
                                    {"TENSORCALL_HEARTBEAT_TIMEOUT", "2.5s"},
                                    {"TENSORCALL_EVICTION_TIMEOUT", "None"},
                                    {"TENSORCALL_JOIN_TIMEOUT", " 1800 s"},
                                    {"TENSORCALL_TLS", "No"},
                                    {"TENSORCALL_SPIN", "0"},
                                    {"TENSORCALL_LOG", "Debug"}});
  EXPECT_EQ(options.join_timeout, 30min);
  EXPECT_EQ(options.tls, false);
  EXPECT_EQ(options.spin, Duration::zero());
  EXPECT_EQ(from_env({{"TENSORCALL_TLS", " "}}).tls, std::nullopt);
  EXPECT_TRUE(options.elastic && !options.dial_only);
  EXPECT_EQ(options.heartbeat_timeout, 2500ms);
  EXPECT_EQ(options.eviction_timeout, kNoTimeout);
  EXPECT_EQ(options.rank, 2);
  EXPECT_EQ(options.world_size, 4);
  EXPECT_EQ(options.master_addr, "localhost");
  EXPECT_EQ(options.master_port, 29500);
  EXPECT_EQ(options.token, "Secret");
  EXPECT_EQ(options.transports, (std::vector<std::string>{"tcp", "shm"}));
  EXPECT_EQ(options.log_level, LogLevel::debug);
}

TEST(Environment, OfTheInnermostLauncherCounts) {
  Variables variables;
  int rank = 0;
  for (const auto& [rank_name, size_name] : {std::pair("SLURM_PROCID", "SLURM_NTASKS"),
                                             {"PMI_RANK", "PMI_SIZE"},
                                             {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                             {"RANK", "WORLD_SIZE"}}) {
    variables[rank_name] = std::to_string(++rank);
    variables[size_name] = std::to_string(rank + 10);
    EXPECT_EQ(from_env(variables).rank, rank);
    EXPECT_EQ(from_env(variables).world_size, rank + 10);
  }
  EXPECT_NE(from_env({{"RANK", "0"}, {"TORCHELASTIC_RESTART_COUNT", "0"}}).job_id,
            from_env({{"RANK", "0"}, {"TORCHELASTIC_RESTART_COUNT", "1"}}).job_id);
}

TEST(Environment, MistakesNameTheVariable) {
  EXPECT_FAILS(UsageError, "tensorcall run", Agent agent(from_env({})));
  for (const auto& mistake : {std::pair("RANK", "one"),
                              {"RANK", "-1"},
                              {"RANK", "2"},
                              {"WORLD_SIZE", "0"},
                              {"WORLD_SIZE", "99999999999"},
                              {"MASTER_PORT", "65536"},
                              {"MASTER_PORT", "80.5"},
                              {"MASTER_ADDR", "localhost:29500"},
                              {"MASTER_ADDR", "tcp://localhost"},
                              {"TENSORCALL_TRANSPORTS", "smh"},
                              {"TENSORCALL_TRANSPORTS", ","},
                              {"TENSORCALL_TLS", "maybe"},
                              {"TENSORCALL_SPIN", "50us"},
                              {"TENSORCALL_SPIN", "50"},
                              {"TENSORCALL_JOIN_TIMEOUT", "30m"},
                              {"TENSORCALL_HEARTBEAT_TIMEOUT", "0.001"},
                              {"TENSORCALL_HEARTBEAT_TIMEOUT", "500ms"},
                              {"TENSORCALL_EVICTION_TIMEOUT", "0"},
                              {"TENSORCALL_LOG", "loud"}}) {
    Variables variables{{"RANK", "0"}, {"WORLD_SIZE", "2"}};
    variables[mistake.first] = mistake.second;
    EXPECT_FAILS(UsageError, mistake.first, Agent agent(from_env(variables))) << mistake.second;
  }
}

TEST(Joining, TakesFourVariablesThoughMasterPortIsInUse) {
  const ConfigHome home;
  const Sequence sequence;
  sequence.occupy(1);
  std::list<Process> ranks;
  for (const char* rank : {"2", "1", "0"}) {
    ranks.emplace_back(Variables{{"RANK", rank},
                                 {"WORLD_SIZE", "3"},
                                 {"MASTER_ADDR", "localhost"},
                                 {"MASTER_PORT", std::to_string(sequence.ports.front().number())},
                                 {"XDG_CONFIG_HOME", home.path}});
  }
  for (Process& rank : ranks) EXPECT_EQ(rank.wait(), 0);
}

TEST(Joining, WorksInAnyOrder) {
  const Port port;
  for (int last = 0; last < 3; ++last) {
    auto early = std::async(std::launch::async, [&] {
      in_parallel(2, [&](int i) { attend(options_for((last + 1 + i) % 3, 3, port)); });
    });
    EXPECT_EQ(early.wait_for(kBrief), std::future_status::timeout);
    attend(options_for(last, 3, port));
  }
}

TEST(Joining, RepeatsOnOnePortWithoutLeakingDescriptors) {
  const auto descriptors = [] { return std::distance(fs::directory_iterator("/proc/self/fd"), {}); };
  const Port port;
  attend(options_for(0, 1, port));
  const auto before = descriptors();
  in_parallel(3, [&](int rank) {
    for (int round = 0; round < 100; ++round) {
      attend(options_for(rank, 3, port, round % 2 == 0 ? "shm" : "tcp"), round);
    }
  });
  EXPECT_TRUE(eventually([&] { return descriptors() <= before; })) << descriptors() << " after " << before;
}

TEST(Joining, SkipsPortsWithSilentListenersUntilNoneIsLeft) {
  const Sequence sequence;
  sequence.occupy(4);
  in_parallel(2, [&](int rank) { attend(sequence.options(rank, 2)); });
  const Sequence full;
  full.occupy(9);
  EXPECT_FAILS(JoinError, "TENSORCALL_RENDEZVOUS_PORT", attend(full.options(0, 2)));
}

TEST(Joining, KeepsJobsWithOneMasterPortApart) {
  const Sequence sequence;
  in_parallel(6, [&](int i) {
    Options options = sequence.options(i % 2, 2);
    options.job_id = std::to_string(i / 2);
    attend(options, i / 2);
  });
}

TEST(Joining, WorksOverIpv6) {
  const int probe = ::socket(AF_INET6, SOCK_STREAM, 0);
  const sockaddr_in6 address{.sin6_family = AF_INET6, .sin6_addr = in6addr_loopback};
  const bool available = ::bind(probe, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
  ::close(probe);
  if (!available) GTEST_SKIP() << "this machine has no IPv6 loopback";
  Cluster group(3, "tcp",
                [](Options& options) { options.master_addr = options.rank == 0 ? "::1" : "[::1]"; });
  for (int rank = 0; rank < 3; ++rank) EXPECT_EQ(group[rank].call<int>((rank + 1) % 3, "echo", 6), 6);
}

TEST(Joining, FailsOnEveryRankIfTheyDisagree) {
  const auto expect_refusal = [](int count, const char* text, const std::function<void(Options&)>& adjust) {
    const Port port;
    in_parallel(count, [&](int rank) {
      Options options = options_for(rank, count, port);
      adjust(options);
      EXPECT_FAILS(JoinError, text, attend(options));
    });
  };
  expect_refusal(2, "has world size 3", [](Options& options) { options.world_size += options.rank; });
  expect_refusal(3, "both named 'twin'", [](Options& options) {
    if (options.rank != 2) options.name = "twin";
    // It hears of that though it is late.
    if (options.rank == 2) std::this_thread::sleep_for(10 * kBrief);
  });
  expect_refusal(3, "claim rank 1", [](Options& options) { options.rank = std::min(options.rank, 1); });
}

TEST(Joining, RefusesASecondRankZeroEvenIfBothStartAtOnce) {
  const Sequence sequence;
  std::atomic<int> refused{0};
  in_parallel(2, [&](int) {
    try {
      attend(sequence.options(0, 2));
    } catch (const JoinError& error) {
      EXPECT_THAT(error.what(), HasSubstr("two processes claim rank 0"));
      ++refused;
      attend(sequence.options(1, 2));
    }
  });
  EXPECT_EQ(refused, 1);
}

TEST(Joining, TimesOutAndSaysWhoIsMissing) {
  const Port port;
  Options options = options_for(0, 3, port);
  options.join_timeout = kBrief;
  EXPECT_FAILS(TimeoutError, "ranks 1, 2 did not come", attend(options));
  options.rank = 1;
  EXPECT_FAILS(TimeoutError, "rank 0 was not found on 127.0.0.1", attend(options));
}

TEST(Trust, AWrongTokenIsExplainedAndDoesNotDisturbTheGroup) {
  const Port port;
  const std::jthread first([&] { attend(options_for(0, 2, port)); });
  Options stranger = options_for(1, 2, port);
  stranger.token = "another";
  EXPECT_FAILS(JoinError, "TENSORCALL_TOKEN", attend(stranger));
  attend(options_for(1, 2, port));
}

TEST(Trust, GarbageOnTheAgentsPortIsHungUpOn) {
  const Port port;
  const std::jthread first([&] { attend(options_for(0, 2, port)); });
  const sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(port.number()), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  std::mt19937 random(1);
  for (int round = 0; round < 64; ++round) {
    // Mostly zeros, and a small first byte, so that some of it passes for the start of a frame.
    std::string garbage(256, '\0');
    for (char& byte : garbage) byte = static_cast<char>(random() % (round + 1) == 0 ? random() : 0);
    garbage[0] = static_cast<char>(round % 5);
    int socket = -1;
    EXPECT_TRUE(eventually([&] {
      if (socket >= 0) ::close(socket);
      socket = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
      return ::connect(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
    }));
    ::send(socket, garbage.data(), garbage.size(), MSG_NOSIGNAL);
    ::shutdown(socket, SHUT_WR);
    while (::read(socket, garbage.data(), garbage.size()) > 0) {
    }
    ::close(socket);
  }
  attend(options_for(1, 2, port));
}

TEST(Trust, RanksThatRaceToMakeTheTokenFileAgreeOnAPrivateOne) {
  const ConfigHome home;
  const Port port;
  const auto without_token = [&](int rank, int world_size) {
    Options options = options_for(rank, world_size, port);
    options.token.clear();
    return options;
  };
  in_parallel(6, [&](int rank) { attend(without_token(rank, 6)); });
  EXPECT_EQ(fs::status(home.token).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(std::distance(fs::directory_iterator(home.token.parent_path()), {}), 1);
  fs::permissions(home.token, fs::perms::others_read, fs::perm_options::add);
  EXPECT_FAILS(JoinError, "needs mode 600", attend(without_token(0, 1)));
}

// Listens, but never connects.
class Refusing final : public Transport {
 public:
  std::string name() const override { return "pigeon"; }
  std::unique_ptr<Listener> listen(const Endpoint& /*where*/, OnAccept /*on_accept*/) override {
    struct Loft final : Listener {
      Endpoint endpoint() const override { return {"loft"}; }
    };
    return std::make_unique<Loft>();
  }
  void connect(const Endpoint& /*where*/, OnConnect on_connect) override {
    on_connect(nullptr, "it is raining");
  }
};

TEST(Transports, EachOfTheDefaultsWorksAlone) {
  for (const std::string& transport : Options().transports)
    EXPECT_EQ(Cluster(2, transport)[0].call<int>(1, "echo", 1), 1) << transport;
}

TEST(Transports, FallBackAndKeepTheReasons) {
  Cluster group(3, "tcp", [](Options& options) {
    options.custom_transports = {std::make_shared<Refusing>()};
    options.transports = {"pigeon", "shm", "tcp"};
    if (options.rank == 2) options.transports = {"tcp"};
  });
  for (const int rank : {1, 2}) EXPECT_EQ(group[0].call<int>(rank, "echo", 1), 1);
  EXPECT_EQ(group[0].stats(1).transport, "shm");
  EXPECT_EQ(group[0].stats(1).refusals, (Variables{{"pigeon", "it is raining"}}));
  EXPECT_EQ(group[0].stats(2).transport, "tcp");
  EXPECT_THAT(group[0].stats(2).refusals["shm"], HasSubstr("does not listen"));
}

TEST(Transports, WithNoneInCommonCallsFailWithTheReasons) {
  Cluster group(2, "tcp", [](Options& options) { options.transports = {options.rank == 0 ? "shm" : "tcp"}; });
  EXPECT_FAILS(PeerLostError, "shm: the peer does not listen", group[0].call(1, "echo", 1));
}

}  // namespace
}  // namespace tensorcall::test
