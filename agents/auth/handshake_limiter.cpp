#include "agents/auth/handshake_limiter.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

namespace tensorcall::agents {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTick = 500ms;

}  // namespace

HandshakeLimiter::HandshakeLimiter(core::EventLoop& loop, std::shared_ptr<rpc::Poller> poller, Rules rules)
    : loop_(loop), poller_(std::move(poller)), rules_(rules) {}

std::shared_ptr<HandshakeLimiter::PendingHandshake> HandshakeLimiter::enter(
    std::weak_ptr<PendingHandshake> pending, std::string host) {
  const std::lock_guard lock(mutex_);
  entries_.push_back({std::move(pending), std::move(host)});
  if (token_ == 0) {
    token_ = poller_->add(weak_from_this());
    tick_soon();
  }
  if (entries_.size() > rules_.capacity)
    std::erase_if(entries_, [](const Entry& each) { return each.pending.expired(); });
  return entries_.size() > rules_.capacity ? make_room() : nullptr;
}

// The oldest of the largest crowd, so that one machine cannot push out another's, nor idle connections one
// that is under way. To prefer those that have spoken outright would let strangers fill the room by speaking,
// since a member is silent until it has been greeted.
std::shared_ptr<HandshakeLimiter::PendingHandshake> HandshakeLimiter::make_room() {
  std::map<std::pair<std::string_view, bool>, std::size_t> crowds;
  std::vector<const std::size_t*> sizes;
  for (const Entry& entry : entries_) {
    const auto pending = entry.pending.lock();
    sizes.push_back(&++crowds[{entry.host, pending && pending->has_spoken()}]);
  }
  const auto largest = std::ranges::max_element(sizes, {}, [](const std::size_t* size) { return *size; });
  const auto loser = entries_.begin() + (largest - sizes.begin());
  std::shared_ptr<PendingHandshake> pending = loser->pending.lock();
  entries_.erase(loser);
  return pending;
}

// A tick waits its turn with a worker that polls, behind the answers that have come. Otherwise a starved
// agent would blame its handshakes for its own delay, and they would all begin again, for ever.
void HandshakeLimiter::tick_soon() {
  loop_.post([&loop = loop_, poller = poller_, token = token_] {
    loop.after(kTick, [poller, token] { poller->wake(token); });
  });
}

rpc::Pollable::Found HandshakeLimiter::poll(Cause /*cause*/) noexcept {
  std::vector<std::shared_ptr<PendingHandshake>> late;
  std::unique_lock lock(mutex_);
  std::erase_if(entries_, [](const Entry& each) { return each.pending.expired(); });
  for (Entry& entry : entries_) {
    auto pending = entry.pending.lock();
    entry.waited += kTick;
    if (pending && entry.waited >= (pending->has_spoken() ? rules_.timeout : rules_.silence_timeout))
      late.push_back(std::move(pending));
  }
  entries_.empty() ? poller_->remove(std::exchange(token_, 0)) : tick_soon();
  lock.unlock();
  for (const auto& pending : late) pending->reject("the peer did not finish the handshake");
  return Found::nothing;
}

}  // namespace tensorcall::agents
