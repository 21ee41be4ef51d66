// The proof of the token, message by message.

#include "agents/auth/handshake.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "serde/control/control.h"
#include "serde/control_types.h"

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
  EXPECT_EQ(pair.dialer.peer_limits().credit_bytes, 1000);
}

TEST(Handshake, TellsBothSidesOfAWrongToken) {
  Pair pair{.dialer{Role::dialer, credentials(1, "guess")}};
  EXPECT_THROW(pair.advance(2), Handshake::Mismatch);
  EXPECT_THROW(pair.dialer.receive(pair.acceptor.take_message().value()), Handshake::Mismatch);
  EXPECT_FALSE(pair.acceptor.done() || pair.dialer.done());
}

// What an end makes of its setting, and of where its peer seems to be.
const Approach kOff;
const Approach kOn{.tls = true};
const Approach kNear{.tls_is_automatic = true};
const Approach kFar{.tls = true, .tls_is_automatic = true};

// Says how the ends go on after their first messages.
std::string agreement_of(const Approach& acceptors, const Approach& dialers) try {
  Handshake acceptor(Role::acceptor, credentials(0), Purpose::calls, acceptors);
  Handshake dialer(Role::dialer, credentials(1), Purpose::calls, dialers);
  dialer.receive(acceptor.take_message().value());
  acceptor.receive(dialer.take_message().value());
  const bool is_tls = dialer.begin_tls();
  EXPECT_EQ(acceptor.begin_tls(), is_tls);
  if (is_tls) {
    dialer.receive(acceptor.take_message().value());
    acceptor.receive(dialer.take_message().value());
  }
  dialer.receive(acceptor.take_message().value());
  EXPECT_TRUE(acceptor.done() && dialer.done());
  return is_tls ? "tls" : "plain";
} catch (const Handshake::Mismatch&) {
  return "error";
}

TEST(Handshake, EndsThatDifferOnTlsFailUnlessBothHaveLeftItToTheAddress) {
  for (const auto& [one, other, outcome] :
       {std::tuple(kOff, kOff, "plain"), std::tuple(kOff, kNear, "plain"), std::tuple(kNear, kNear, "plain"),
        std::tuple(kOn, kOn, "tls"), std::tuple(kOn, kFar, "tls"), std::tuple(kFar, kFar, "tls"),
        std::tuple(kFar, kNear, "tls"), std::tuple(kOff, kFar, "error"), std::tuple(kOff, kOn, "error"),
        std::tuple(kOn, kNear, "error")}) {
    EXPECT_EQ(agreement_of(one, other), outcome);
    EXPECT_EQ(agreement_of(other, one), outcome);
  }
}

TEST(Handshake, AnEndThatWantsTlsProvesNothingInTheClearWhateverThePeerClaims) {
  for (const Approach& own : {kOn, kFar}) {
    for (const Approach& claimed : {kOff, kOn, kNear, kFar}) {
      for (const Role role : {Role::acceptor, Role::dialer}) {
        Handshake peer(Role::dialer, credentials(1), Purpose::calls, claimed);
        Handshake greeter(Role::acceptor, credentials(2), Purpose::calls, claimed);
        std::string message = greeter.take_message().value();
        if (role == Role::acceptor) {
          peer.receive(message);
          message = peer.take_message().value();
        }
        Handshake end(role, credentials(0), Purpose::calls, own);
        bool has_failed = false;
        try {
          end.receive(message);
        } catch (const Handshake::Mismatch&) {
          has_failed = true;
        }
        const std::string answer = end.take_message().value();
        EXPECT_EQ(serde::from_thrift<wire::Greeting>(std::as_bytes(std::span(answer))).proof, "");
        EXPECT_FALSE(end.done());
        EXPECT_NE(end.begin_tls(), has_failed);
      }
    }
  }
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
    EXPECT_EQ(pair.dialer.peer_limits().credit_bytes, 1000) << i;
    EXPECT_EQ(pair.dialer.peer_limits().limits.max_tensors, Limits().max_tensors) << i;
  }
}

}  // namespace
}  // namespace tensorcall::agents
