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

Lobby::Lobby(core::EventLoop& loop, std::shared_ptr<rpc::Poller> poller, Rules rules)
    : loop_(loop), poller_(std::move(poller)), rules_(rules) {}

std::shared_ptr<Lobby::Guest> Lobby::enter(std::weak_ptr<Guest> guest, std::string host) {
  const std::lock_guard lock(mutex_);
  stays_.push_back({std::move(guest), std::move(host)});
  if (token_ == 0) {
    token_ = poller_->add(weak_from_this());
    tick_soon();
  }
  if (stays_.size() > rules_.capacity)
    std::erase_if(stays_, [](const Stay& each) { return each.guest.expired(); });
  return stays_.size() > rules_.capacity ? make_room() : nullptr;
}

// The oldest of the largest crowd, so that one machine cannot push out another's, nor idle connections one
// that is under way. To prefer those that have spoken outright would let strangers fill the room by speaking,
// since a member is silent until it has been greeted.
std::shared_ptr<Lobby::Guest> Lobby::make_room() {
  std::map<std::pair<std::string_view, bool>, std::size_t> crowds;
  std::vector<const std::size_t*> sizes;
  for (const Stay& stay : stays_) {
    const auto guest = stay.guest.lock();
    sizes.push_back(&++crowds[{stay.host, guest && guest->has_spoken()}]);
  }
  const auto largest = std::ranges::max_element(sizes, {}, [](const std::size_t* size) { return *size; });
  const auto loser = stays_.begin() + (largest - sizes.begin());
  std::shared_ptr<Guest> guest = loser->guest.lock();
  stays_.erase(loser);
  return guest;
}

// A tick waits its turn with the leading thread, behind the answers that have come. Otherwise a starved agent
// would blame its guests for its own delay, and they would all begin again, for ever.
void Lobby::tick_soon() {
  loop_.post([&loop = loop_, poller = poller_, token = token_] {
    loop.after(kTick, [poller, token] { poller->wake(token); });
  });
}

Duration Lobby::poll(Cause /*cause*/) noexcept {
  std::vector<std::shared_ptr<Guest>> late;
  std::unique_lock lock(mutex_);
  std::erase_if(stays_, [](const Stay& each) { return each.guest.expired(); });
  for (Stay& stay : stays_) {
    auto guest = stay.guest.lock();
    stay.waited += kTick;
    if (guest && stay.waited >= (guest->has_spoken() ? rules_.patience : rules_.patience_with_silent))
      late.push_back(std::move(guest));
  }
  stays_.empty() ? poller_->remove(std::exchange(token_, 0)) : tick_soon();
  lock.unlock();
  for (const auto& guest : late) guest->turn_away("the peer did not finish the handshake");
  return Duration::zero();
}

}  // namespace tensorcall::agents
