// Keeps a member in its group, from the end of `join` until it leaves. Each member has one control link, to
// the most senior one that it can reach, which coordinates. Calls depend on none of this.
//
// It has a thread, on which all its parts run. One other thread at a time may call it.
#pragma once

#include <deque>
#include <future>
#include <thread>

#include "agents/membership/elastic_join.h"
#include "agents/membership/failure_detector.h"
#include "agents/membership/join.h"
#include "agents/membership/shutdown_protocol.h"

namespace tensorcall::agents {

class Membership {
 public:
  // Fills the roster. Throws JoinError.
  Membership(MembershipContext context, Joined joined);
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  // Says that this member leaves.
  ~Membership();

  // Starts the thread. Throws Error if there is none to be had.
  void start();
  // For a group with a fixed size. Returns once every member is here and all are idle. Throws TimeoutError,
  // or PeerLostError if this member has been replaced.
  void shutdown(core::Time deadline, IdleCheck& check);

 private:
  void run();
  void stop();
  core::Time step();
  core::Time detect_failures();
  void finish();
  void say_goodbye();

  void on_event(const Event& event);
  void on_opened(const LinkPtr& link, const ControlPeer& control_peer);
  void on_coordinators_message(const wire::Control& message);
  void on_followers_message(const LinkPtr& link, const wire::Control& message);
  void on_relay_message(const LinkPtr& link, const wire::Control& message);
  void on_lost(MemberInfo member, const std::string& reason);
  void relay(wire::DialBack request);
  void release_dial_backs();

  const MembershipContext context_;
  std::unique_ptr<Listener> listener_;
  // All that are open, but for those to and from relays.
  std::map<LinkPtr, ControlPeer> links_;
  // The incarnations at their other ends.
  std::multiset<std::uint64_t> linked_;
  std::string roster_to_relay_;
  // They have overtaken an update of the roster, which comes through a relay.
  std::deque<wire::DialBack> early_dial_backs_;
  Coordinator coordinator_{context_};
  Follower follower_{context_};
  ElasticJoin elastic_join_{context_, coordinator_};
  ShutdownProtocol shutdown_{context_, coordinator_, follower_};
  FailureDetector failure_detector_{
      context_, [this](const MemberInfo& member, const std::string& reason) { on_lost(member, reason); }};

  bool is_stopping_ = false;
  // Set if the group has shut down, or has no place for this member any more.
  std::optional<std::promise<void>> end_{std::in_place};
  std::future<void> ended_ = end_->get_future();
  std::thread thread_;
};

}  // namespace tensorcall::agents
