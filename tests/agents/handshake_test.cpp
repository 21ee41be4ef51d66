// The proof of the token, message by message.

#include "agents/handshake.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace tensorcall::agents {
namespace {

Credentials credentials(int rank, const char* token = "secret", const char* group = "group") {
  return {token, group, rank, {.credit_bytes = 1000U + rank}};
}

struct Pair {
  // Delivers the next `count` of the three messages, and returns the last of them.
  std::string advance(int count) {
    std::string message;
    for (; count > 0; --count, ++step) {
      message = (step % 2 == 0 ? acceptor : dialer).take_message().value();
      next_receiver().receive(message);
    }
    return message;
  }
  Handshake& next_receiver() { return step % 2 == 0 ? dialer : acceptor; }

  Handshake acceptor{Role::acceptor, credentials(0)};
  Handshake dialer{Role::dialer, credentials(1)};
  int step = 0;
};

TEST(Handshake, ProvesRanksAndTermsWithoutSendingTheToken) {
  Pair pair;
  EXPECT_FALSE(pair.dialer.take_message());
  for (int step = 0; step < 3; ++step) {
    EXPECT_FALSE(pair.dialer.done());
    EXPECT_EQ(pair.advance(1).find("secret"), std::string::npos);
  }
  EXPECT_TRUE(pair.acceptor.done() && pair.dialer.done());
  EXPECT_EQ(pair.acceptor.peer_rank(), 1);
  EXPECT_EQ(pair.dialer.peer_terms().credit_bytes, 1000);
}

TEST(Handshake, TellsBothSidesOfAWrongToken) {
  Pair pair{.dialer{Role::dialer, credentials(1, "guess")}};
  EXPECT_THROW(pair.advance(2), Handshake::Mismatch);
  EXPECT_THROW(pair.dialer.receive(pair.acceptor.take_message().value()), Handshake::Mismatch);
  EXPECT_FALSE(pair.acceptor.done() || pair.dialer.done());
}

TEST(Handshake, SaysNothingToAnotherGroup) {
  Pair pair{.dialer{Role::dialer, credentials(1, "secret", "neighbour")}};
  EXPECT_THROW(pair.advance(1), Error);
  EXPECT_FALSE(pair.dialer.take_message());
}

TEST(Handshake, RefusesAReplay) {
  Pair recorded;
  const std::array messages{recorded.advance(1), recorded.advance(1), recorded.advance(1)};
  Pair fresh;
  EXPECT_THROW(fresh.acceptor.receive(messages[1]), Handshake::Mismatch);
  fresh.dialer.receive(messages[0]);
  EXPECT_THROW(fresh.dialer.receive(messages[2]), Handshake::Mismatch);
}

TEST(Handshake, RefusesItsOwnMessages) {
  Pair pair;
  const std::string greeting = pair.advance(1);
  EXPECT_THROW(pair.acceptor.receive(greeting), Handshake::Mismatch);
  EXPECT_THROW(pair.dialer.receive(pair.dialer.take_message().value()), Handshake::Mismatch);
}

TEST(Handshake, ProvesNothingToItselfOrToAnotherMemberThanWasDialled) {
  Credentials first = credentials(0);
  first.incarnation = 7;
  for (const Handshake& dialer :
       {Handshake(Role::dialer, first),
        Handshake(Role::dialer, credentials(1), Purpose::calls, {.incarnation = 8})}) {
    Pair pair{{Role::acceptor, first}, dialer};
    EXPECT_THROW(pair.advance(1), Handshake::Stranger);
    EXPECT_FALSE(pair.dialer.take_message());
  }
}

TEST(Handshake, NeverAcceptsAnOfferThatWasChangedOnItsWay) {
  const std::size_t size = Pair().advance(1).size();
  for (std::size_t i = 0; i < size; ++i) {
    Pair pair{.step = 1};
    std::string greeting = pair.acceptor.take_message().value();
    greeting[i] ^= 2;
    try {
      pair.dialer.receive(greeting);
      pair.advance(2);
    } catch (const Error&) {
      continue;
    }
    // Only the envelope, which means nothing, can have changed.
    EXPECT_EQ(pair.dialer.peer_rank(), 0) << i;
    EXPECT_EQ(pair.dialer.peer_terms().credit_bytes, 1000) << i;
    EXPECT_EQ(pair.dialer.peer_terms().limits.max_tensors, Limits().max_tensors) << i;
  }
}

}  // namespace
}  // namespace tensorcall::agents
