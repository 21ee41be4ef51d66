// Meeting through a store, a file or a host name, and where agents listen.

#include <arpa/inet.h>
#include <dlfcn.h>
#include <netdb.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <barrier>
#include <filesystem>
#include <fstream>
#include <future>
#include <list>
#include <set>
#include <sstream>

#include <fmt/core.h>

#include "agents/membership/control_codec.h"
#include "core/os/interruption.h"
#include "core/os/system.h"
#include "serde/control/control.h"
#include "tests/agents/support.h"

namespace {

std::atomic<int> silent_lookups{0};
std::atomic<bool> late_name_exists{false};

}  // namespace

// The name server of these tests. It replaces the C library's for the whole program.
extern "C" int getaddrinfo(const char* name, const char* service, const addrinfo* req, addrinfo** pai) {
  const auto real = reinterpret_cast<decltype(&getaddrinfo)>(::dlsym(RTLD_NEXT, "getaddrinfo"));
  const std::string_view host = name;
  if (!host.ends_with(".test")) return real(name, service, req, pai);
  if (host == "silent.test") {
    ++silent_lookups;
    while (true) ::pause();
  }
  const bool exists = host == "debian.test" || (host == "late.test" && late_name_exists.exchange(true));
  return exists ? real("127.0.1.1", service, req, pai) : EAI_NONAME;
}

namespace tensorcall::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

// Joins, checks that every rank is of the same group, and shuts down.
void join_and_call(const Options& options, int group = 0) {
  Agent agent(options);
  agent.serve("group", [group] { return group; });
  agent.join();
  for (int rank = 0; rank < agent.world_size(); ++rank) EXPECT_EQ(agent.call<int>(rank, "group"), group);
  agent.shutdown(kWaitLimit);
}

std::future<void> start(const Options& options, int group = 0) {
  return std::async(std::launch::async, join_and_call, options, group);
}

Options briefly(Options options) {
  options.join_timeout = kBrief;
  return options;
}

// The sockets on which this process listens, as address and port.
std::set<std::pair<std::string, int>> listening() {
  std::set<std::pair<std::string, int>> found;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc/self/fd")) {
    const int socket = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t size = sizeof listens;
    if (::getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) != 0 || listens == 0) continue;
    sockaddr_storage storage{};
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    std::array<char, NI_MAXHOST> host{};
    std::array<char, NI_MAXSERV> port{};
    size = sizeof storage;
    if (::getsockname(socket, address, &size) != 0 || storage.ss_family == AF_UNIX) continue;
    ::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV);
    found.emplace(host.data(), std::stoi(port.data()));
  }
  return found;
}

// Neighbouring ports that no other program gets.
struct Range {
  explicit Range(std::size_t count) {
    while (ports.size() < count) {
      ports.emplace_back(ports.empty() ? 0 : ports.back().number() + 1);
      if (ports.back().number() == 0) ports.clear();
    }
  }
  PortRange get() const { return {ports.front().number(), ports.back().number()}; }

  std::list<Port> ports;
};

class MemoryStore final : public Store {
 public:
  void set(const std::string& key, const std::string& value) override {
    const std::lock_guard lock(mutex_);
    values_[key] = edit ? edit(value) : value;
  }
  std::optional<std::string> get(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    ++reads;
    return values_.contains(key) ? std::optional(values_[key]) : std::nullopt;
  }
  Variables values() {
    const std::lock_guard lock(mutex_);
    return values_;
  }

  std::function<std::string(const std::string&)> edit;
  std::atomic<int> reads{0};

 private:
  std::mutex mutex_;
  Variables values_;
};

class StoreRendezvous : public testing::Test {
 protected:
  Options options(int rank, int world_size = 2) const {
    Options options = options_for(rank, world_size, Port());
    options.rendezvous_port = 0;
    options.store = store_;
    return options;
  }

  const std::shared_ptr<MemoryStore> store_ = std::make_shared<MemoryStore>();
};

TEST_F(StoreRendezvous, NeedsNoMasterAddrAndWinsOverAFile) {
  in_parallel(3, [&](int rank) {
    Options own = options(rank, 3);
    own.master_addr = "";
    own.rendezvous_file = "/no such directory/file";
    join_and_call(own);
  });
}

TEST_F(StoreRendezvous, JobsThatShareAStoreStayApart) {
  in_parallel(6, [&](int i) {
    Options own = options(i % 2);
    own.job_id = fmt::format("j\u00f6b\n{}", i / 2);
    join_and_call(own, i / 2);
  });
  for (const auto& [key, value] : store_->values()) EXPECT_THAT(key + value, testing::MatchesRegex("[ -~]+"));
}

TEST_F(StoreRendezvous, AddressesThatRefuseOrStaySilentArePassedOver) {
  const Port port;
  const core::Descriptor silent(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(port.number()), .sin_addr = {::inet_addr("127.0.0.2")}};
  ASSERT_EQ(::bind(silent.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), 0);
  ASSERT_EQ(::listen(silent.get(), 16), 0);
  store_->edit = [](std::string value) { return value.insert(value.rfind(' '), " 127.0.0.2 127.0.0.3"); };
  in_parallel(3, [&](int rank) {
    Options own = options(rank, 3);
    own.network_interface = "lo";
    own.rendezvous_port = port.number();
    join_and_call(own);
  });
}

TEST_F(StoreRendezvous, AStaleKeyNeverLeadsIntoTheGroupThatNowHasItsPort) {
  const Port port;
  const auto other_store = std::make_shared<MemoryStore>();
  Options first = options(0);
  first.rendezvous_port = port.number();
  EXPECT_FAILS(TimeoutError, "rank 1 did not come", join_and_call(briefly(first)));
  first.store = other_store;
  auto other_first = start(first, 1);
  ASSERT_TRUE(eventually([&] { return !other_store->values().empty(); }));

  auto second = start(options(1));
  ASSERT_TRUE(eventually([&] { return store_->reads >= 3; }));
  join_and_call(options(0));
  second.get();

  Options other_second = options(1);
  other_second.store = other_store;
  join_and_call(other_second, 1);
  other_first.get();
}

TEST_F(StoreRendezvous, AValueThatMakesNoSenseIsWaitedOut) {
  for (const char* junk : {"", "nonce", "nonce 99999 127.0.0.1", "nonce 1 no-address"}) {
    store_->set("tensorcall/29500/", junk);
    EXPECT_FAILS(TimeoutError, "the store, which has no address", join_and_call(briefly(options(1)))) << junk;
  }
}

TEST_F(StoreRendezvous, AWrongTokenIsExplained) {
  auto first = start(options(0));
  Options stranger = options(1);
  stranger.token = "another";
  EXPECT_FAILS(JoinError, "TENSORCALL_TOKEN", join_and_call(stranger));
  join_and_call(options(1));
  first.get();
}

TEST_F(StoreRendezvous, OfTwoElasticFoundersThatPublishAtOnceOneIsRefused) {
  // Both have looked for a rival before either writes, and both have written before either goes on.
  struct InStep final : Store {
    explicit InStep(std::shared_ptr<Store> inner) : inner(std::move(inner)) {}
    void set(const std::string& key, const std::string& value) override {
      both.arrive_and_wait();
      inner->set(key, value);
      both.arrive_and_wait();
    }
    std::optional<std::string> get(const std::string& key) override { return inner->get(key); }
    std::shared_ptr<Store> inner;
    std::barrier<> both{2};
  };
  Options own = options(0);
  own.elastic = true;
  own.store = std::make_shared<InStep>(store_);
  std::array<Agent, 2> founders{Agent(own), Agent(own)};
  std::atomic<int> refusals = 0;
  in_parallel(2, [&](int i) {
    if (fails(typeid(JoinError), "two processes claim rank 0", [&] { founders.at(i).join(); })) ++refusals;
  });
  EXPECT_EQ(refusals, 1);
}

TEST_F(StoreRendezvous, WhatTheStoreThrowsOnTheJoiningThreadComesOutOfJoin) {
  struct Broken final : Store {
    void set(const std::string& key, const std::string& /*value*/) override { get(key); }
    std::optional<std::string> get(const std::string& /*key*/) override {
      EXPECT_EQ(std::this_thread::get_id(), joiner);
      throw std::out_of_range("the store is down");
    }
    std::thread::id joiner = std::this_thread::get_id();
  };
  for (const int rank : {0, 1}) {
    Options own = options(rank);
    own.store = std::make_shared<Broken>();
    EXPECT_FAILS(std::out_of_range, "the store is down", join_and_call(own));
  }
}

class FileRendezvous : public testing::Test {
 protected:
  FileRendezvous() { fs::create_directory(directory_); }
  ~FileRendezvous() override { fs::remove_all(directory_); }

  Options options(int rank, int world_size = 2) const {
    Options options = options_for(rank, world_size, port_);
    options.rendezvous_file = file_;
    return options;
  }
  std::string content() const { return (std::ostringstream() << std::ifstream(file_).rdbuf()).str(); }
  void expect_refusal(const std::string& text) const {
    for (const int rank : {0, 1}) EXPECT_FAILS(JoinError, text, join_and_call(options(rank)));
  }

  // What stale files point at, so that no test knocks on another program's port.
  const Port port_;
  const fs::path directory_ = fs::temp_directory_path() / ("tensorcall-test-" + core::random_hex(8));
  fs::path file_ = directory_ / "meet";
};

TEST_F(FileRendezvous, WorksInAnyOrderAndLeavesOneFileWithoutTheToken) {
  for (int last = 0; last < 3; ++last) {
    std::array early{start(options((last + 1) % 3, 3)), start(options((last + 2) % 3, 3))};
    EXPECT_EQ(early[0].wait_for(kBrief), std::future_status::timeout);
    join_and_call(options(last, 3));
    for (auto& rank : early) rank.get();
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(directory_), {}), 1);
  EXPECT_THAT(content(), testing::StartsWith("tensorcall"));
  EXPECT_THAT(content(), testing::Not(HasSubstr(options(0).token)));
}

TEST_F(FileRendezvous, ServesOneGroupAfterAnother) {
  in_parallel(3, [&](int rank) {
    for (int round = 0; round < 10; ++round) join_and_call(options(rank, 3), round);
  });
}

TEST_F(FileRendezvous, SurvivesTheFileOfAnotherJobThatFailed) {
  Options failed = briefly(options(0));
  failed.job_id = "yesterday";
  EXPECT_FAILS(TimeoutError, "did not come", join_and_call(failed));
  in_parallel(2, [&](int rank) { join_and_call(options(rank)); });
}

TEST_F(FileRendezvous, TakesAnEmptyFileAUrlAndALink) {
  std::ofstream(file_).close();
  const fs::path link = directory_ / "link";
  fs::create_symlink("meet", link);
  in_parallel(2, [&](int rank) {
    Options own = options(rank);
    own.rendezvous_file = rank == 0 ? link.string() : "file://" + file_.string();
    join_and_call(own);
  });
  EXPECT_TRUE(fs::is_symlink(link));
}

TEST_F(FileRendezvous, LeavesOtherFilesAlone) {
  std::ofstream(file_) << "three weeks of training";
  expect_refusal("holds something else");
  EXPECT_EQ(content(), "three weeks of training");
  fs::remove(file_);
  ASSERT_EQ(::mkfifo(file_.c_str(), 0600), 0);
  expect_refusal("not a regular file");
  EXPECT_TRUE(fs::is_fifo(file_));
  file_ = directory_;
  expect_refusal("not a regular file");
}

TEST_F(FileRendezvous, AMissingDirectoryFailsEveryRankAtOnce) {
  file_ = directory_ / "typo" / "meet";
  expect_refusal("cannot open its directory");
}

TEST_F(FileRendezvous, ATimeoutSaysWhatTheFileHeld) {
  EXPECT_FAILS(TimeoutError, file_.string() + ", which has no address", join_and_call(briefly(options(1))));
  EXPECT_FAILS(TimeoutError, "rank 1 did not come", join_and_call(briefly(options(0))));
  // On a busy machine, the time may be over before the first look.
  EXPECT_TRUE(eventually([&] {
    return fails(typeid(TimeoutError), "from an earlier run", [&] { join_and_call(briefly(options(1))); });
  }));
}

Options named(const char* host, int rank, int world_size, const Port& port) {
  Options options = options_for(rank, world_size, port);
  options.master_addr = host;
  return options;
}

TEST(HostName, ThatMapsToLoopbackHereStillLetsOtherMachinesIn) {
  const Port for_observers;
  Cluster group(3, "tcp", [&](Options& options) {
    options.master_addr = "debian.test";
    options.observer_port = for_observers.number();
  });
  EXPECT_THAT(listening(), testing::AllOf(testing::SizeIs(4),
                                          testing::Each(testing::Key(testing::AnyOf("::", "0.0.0.0")))));
  for (int i = 0; i < 9; ++i) EXPECT_EQ(group[i / 3].call<int>(i % 3, "echo", i), i);
}

TEST(HostName, MayAppearLate) {
  const Port port;
  late_name_exists = false;
  in_parallel(2, [&](int rank) { join_and_call(named("late.test", rank, 2, port)); });
}

TEST(HostName, ThatIsUnknownIsBlamedForTheTimeout) {
  const Port port;
  EXPECT_TRUE(eventually([&] {
    return fails(typeid(TimeoutError), "cannot look up unknown.test",
                 [&] { join_and_call(briefly(named("unknown.test", 1, 2, port))); });
  }));
}

TEST(HostName, LoopbackIsPointedOutInATimeout) {
  const Port port;
  for (const int rank : {0, 1}) {
    EXPECT_FAILS(TimeoutError, "MASTER_ADDR", join_and_call(briefly(options_for(rank, 2, port))));
  }
}

class InterruptWhen final : core::Interruption {
 public:
  explicit InterruptWhen(std::function<bool()> condition) : condition_(std::move(condition)) {}

 private:
  bool ask() noexcept override { return condition_(); }

  std::function<bool()> condition_;
};

// Without the interruption, join would never end.
void expect_to_be_interrupted(
    Options options, const std::function<bool()>& when = [] { return true; }) {
  options.join_timeout = kNoTimeout;
  const InterruptWhen interruption(when);
  EXPECT_THROW(join_and_call(options), Error);
}

TEST(Interrupting, EndsAJoinWhoseLookupHangs) {
  const int before = silent_lookups;
  expect_to_be_interrupted(named("silent.test", 1, 2, Port()), [&] { return silent_lookups > before; });
}

TEST(Interrupting, EndsAJoinThatGetsNoAnswer) {
  const Port port;
  port.occupy();
  expect_to_be_interrupted(options_for(1, 2, port));
}

TEST_F(FileRendezvous, WaitingCanBeInterrupted) {
  for (const int rank : {1, 0}) expect_to_be_interrupted(options(rank));
}

TEST(Interface, IsTheOnlyOneThatTakesCalls) {
  const Port for_observers;
  Cluster group(2, "tcp", [&](Options& options) {
    options.master_addr = "debian.test";
    options.observer_port = for_observers.number();
    options.network_interface = "lo";
  });
  EXPECT_THAT(listening(), testing::AllOf(testing::SizeIs(3), testing::Each(testing::Key("127.0.0.1"))));
  for (const int rank : {0, 1}) EXPECT_EQ(group[rank].call<int>(1 - rank, "echo", 5), 5);
}

TEST_F(StoreRendezvous, EveryListenerIsOnTheInterfaceAndInTheRange) {
  const Range range(4);
  const auto confined = [&](int rank) {
    Options own = options(rank, 3);
    own.transports = {"tcp", "shm"};
    own.network_interface = "lo";
    own.port_range = range.get();
    return own;
  };
  std::array early{start(confined(0)), start(confined(1))};
  EXPECT_TRUE(eventually([] { return listening().size() == 3; }));
  EXPECT_THAT(listening(),
              testing::Each(testing::Pair("127.0.0.1", testing::AllOf(testing::Ge(range.get().first),
                                                                      testing::Le(range.get().last)))));
  join_and_call(confined(2));
  for (auto& rank : early) rank.get();
}

TEST(Ports, ThatAreTakenOrMeantForTheRendezvousAreSkipped) {
  const Range range(3);
  range.ports.back().occupy();
  in_parallel(2, [&](int rank) {
    Options options = options_for(rank, 2, range.ports.front(), rank == 0 ? "tcp" : "shm");
    options.port_range = range.get();
    Agent agent(options);
    agent.join();
    if (rank == 0) {
      EXPECT_THAT(listening(), testing::ElementsAre(testing::Pair("127.0.0.1", range.get().first + 1),
                                                    testing::Pair("127.0.0.1", range.get().last)));
    }
    agent.shutdown(kWaitLimit);
  });
}

TEST_F(StoreRendezvous, ARangeThatIsUsedUpFailsJoin) {
  const Range range(1);
  Options own = options(0);
  own.port_range = range.get();
  EXPECT_FAILS(JoinError, "rank 0 finds no free port", join_and_call(own));
  range.ports.front().occupy();
  own.rank = 1;
  EXPECT_FAILS(JoinError, "Widen port_range (TENSORCALL_PORT_RANGE)", join_and_call(own));
}

wire::Control roster_of(int size) {
  wire::Roster roster;
  for (int rank = 0; rank < size; ++rank) {
    roster.members.emplace_back().rank = rank;
    roster.members.back().name = "worker" + std::to_string(rank);
  }
  wire::Control message;
  message.__set_roster(roster);
  return message;
}

TEST(ControlCodec, CompressesOnlyALargeMessage) {
  EXPECT_EQ(agents::encode_control(roster_of(2)), serde::to_thrift(roster_of(2)));
  const std::string bytes = agents::encode_control(roster_of(1000));
  EXPECT_LT(bytes.size(), serde::to_thrift(roster_of(1000)).size() / 2);
  EXPECT_TRUE(agents::decode_control(bytes) == roster_of(1000));
}

TEST(ControlCodec, RefusesACompressedMessageOfTheWrongSize) {
  const std::string bytes = agents::encode_control(roster_of(1000));
  const auto sound = serde::from_thrift<wire::Control>(std::as_bytes(std::span(bytes)));
  for (const std::int32_t size : {-1, 0, sound.deflated.size - 1, sound.deflated.size + 1, INT32_MAX}) {
    wire::Control message = sound;
    message.deflated.size = size;
    EXPECT_THROW(agents::decode_control(serde::to_thrift(message)), SerializationError) << size;
  }
  wire::Control cut_short = sound;
  cut_short.deflated.bytes.resize(sound.deflated.bytes.size() / 2);
  EXPECT_THROW(agents::decode_control(serde::to_thrift(cut_short)), SerializationError);
}

}  // namespace
}  // namespace tensorcall::test
