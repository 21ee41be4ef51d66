// The moments at which the roster knows more than the links do. A test acts in them from Roster::set.

#include "agents/peers/peer_links.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/agents/support.h"
#include "transport/self/self_connection.h"
#include "transport/tcp/tcp_transport.h"

namespace tensorcall::agents {
namespace {

class PeerLinksTest : public testing::Test {
 protected:
  PeerLinksTest() {
    engine_->start(loop_, [] {});
    peers_->introduce(0, [](int /*rank*/) {});
  }
  ~PeerLinksTest() override {
    engine_->close("the test is over");
    engine_->stop();
    loop_.stop();
  }

  // Rank 1 gets that incarnation, and `in_between` runs when only the roster knows.
  void announce(std::uint64_t incarnation, const std::function<void()>& in_between) {
    const MemberInfo member{{1, "worker", incarnation}};
    roster_->set(member, [&] {
      in_between();
      peers_->on_member_change(member);
    });
  }

  void connect(std::uint64_t incarnation) {
    peers_->admit("test", {.connection = std::make_unique<transport::SelfConnection>(engine_->pool()),
                           .rank = 1,
                           .peer_limits = {options_.credit_bytes, options_.limits},
                           .incarnation = incarnation});
  }

  std::vector<std::uint64_t> connected() const {
    std::vector<std::uint64_t> incarnations;
    for (const auto& link : peers_->all_links()) {
      if (!link->closed()) incarnations.push_back(link->peer_incarnation());
    }
    return incarnations;
  }

  const Options options_;
  core::EventLoop loop_;
  const std::shared_ptr<rpc::Engine> engine_ =
      std::make_shared<rpc::Engine>(options_, [](Frame&, core::Staging) {});
  // No member has an endpoint, so it dials nothing.
  const std::shared_ptr<Transport> tcp_ = std::make_shared<transport::TcpTransport>(loop_);
  const std::shared_ptr<Roster> roster_ = std::make_shared<Roster>(engine_->scheduler(), engine_->logger());
  const std::shared_ptr<PeerLinks> peers_ =
      std::make_shared<PeerLinks>(engine_, roster_, Dialler(engine_, nullptr, {tcp_}, Purpose::calls),
                                  nullptr, std::make_shared<transport::CudaTransport>(options_), options_);
};

TEST_F(PeerLinksTest, KeepTheFirstConnectionOfARestartedMember) {
  peers_->serve();
  announce(10, [&] { connect(10); });
  EXPECT_THAT(connected(), testing::ElementsAre(10));
  announce(11, [&] { connect(11); });
  EXPECT_THAT(connected(), testing::ElementsAre(11));
}

TEST_F(PeerLinksTest, KeepAnEarlyConnectionIfServingBeginsWhileItsMemberIsAnnounced) {
  connect(10);
  announce(10, [&] { peers_->serve(); });
  EXPECT_THAT(connected(), testing::ElementsAre(10));
}

TEST_F(PeerLinksTest, ForgetALinkThatHasClosedAndListTheNextOne) {
  peers_->serve();
  announce(10, [&] { connect(10); });
  peers_->link_to(1)->close("the test has closed it");
  ASSERT_TRUE(test::eventually([&] {
    peers_->trim();
    return peers_->all_links().empty();
  }));
  connect(10);
  peers_->trim();
  EXPECT_THAT(connected(), testing::ElementsAre(10));
}

TEST_F(PeerLinksTest, StopDiallingAMemberThatHasLeft) {
  MemberInfo member{{1, "worker", 10}};
  announce(10, [] {});
  const auto link = peers_->link_to(1);
  EXPECT_FALSE(link->closed());
  member.state = MemberState::left;
  peers_->on_member_change(member);
  EXPECT_TRUE(link->closed());
}

TEST(RankTables, ShowAnItemOnlyOnceItIsFilled) {
  RankTable<int> table;
  table.add(300, [&](int& item) {
    EXPECT_EQ(table.find(300), nullptr);
    item = 7;
  });
  EXPECT_THAT(table.find(300), testing::Pointee(7));
}

}  // namespace
}  // namespace tensorcall::agents
