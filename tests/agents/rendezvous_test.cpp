// Meeting through a store or a file.

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <barrier>
#include <filesystem>
#include <fstream>
#include <sstream>

#include <fmt/core.h>

#include "core/os/system.h"
#include "tests/agents/meeting.h"

namespace tensorcall::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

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
  auto other_first = begin_joining(first, 1);
  ASSERT_TRUE(eventually([&] { return !other_store->values().empty(); }));

  auto second = begin_joining(options(1));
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
  auto first = begin_joining(options(0));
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
    std::array early{begin_joining(options((last + 1) % 3, 3)), begin_joining(options((last + 2) % 3, 3))};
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

TEST_F(FileRendezvous, WaitingCanBeInterrupted) {
  for (const int rank : {1, 0}) expect_to_be_interrupted(options(rank));
}

}  // namespace
}  // namespace tensorcall::test
