#include "agents/lobby.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

namespace tensorcall::agents {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTick = 500ms;

}  // namespace

Lobby::Lobby(core::EventLoop& loop, Duration patience, std::size_t capacity)
    : loop_(loop), patience_(patience), capacity_(capacity) {}

std::shared_ptr<Lobby::Guest> Lobby::enter(std::weak_ptr<Guest> guest, std::string host) {
  const std::lock_guard lock(mutex_);
  stays_.push_back({std::move(guest), std::move(host)});
  if (!std::exchange(is_ticking_, true)) loop_.post([self = shared_from_this()] { self->tick_soon(); });
  if (stays_.size() > capacity_) std::erase_if(stays_, [](const Stay& each) { return each.guest.expired(); });
  return stays_.size() > capacity_ ? make_room() : nullptr;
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

void Lobby::tick_soon() {
  loop_.after(kTick, [self = shared_from_this()] { self->tick(); });
}

void Lobby::tick() {
  std::vector<std::weak_ptr<Guest>> late;
  std::unique_lock lock(mutex_);
  for (Stay& stay : stays_) {
    if ((stay.waited += kTick) >= patience_) late.push_back(std::move(stay.guest));
  }
  std::erase_if(stays_, [](const Stay& each) { return each.guest.expired(); });
  is_ticking_ = !stays_.empty();
  if (is_ticking_) tick_soon();
  lock.unlock();
  for (const auto& each : late) {
    if (const auto guest = each.lock()) guest->turn_away("the peer did not finish the handshake");
  }
}

}  // namespace tensorcall::agents
