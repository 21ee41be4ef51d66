#include "transport/lanes/lane_set.h"

#include <algorithm>
#include <sstream>

namespace tensorcall::transport::lanes {
namespace {

// Clouds cap a flow at about a tenth of the link.
constexpr std::size_t kLanesPerInterface = 8;
constexpr std::size_t kMostLanes = 32;
constexpr int kSecondsUntilParting = 3;
constexpr int kSecondsUntilRefused = 2;
constexpr int kSecondsUntilAskingAgain = 10;

}  // namespace

void LaneSet::admit(std::unique_ptr<Connection> connection) noexcept {
  std::unique_lock lock(mutex_);
  if (offered_.empty()) return;
  std::shared_ptr<void> permit = std::move(offered_.back());
  offered_.pop_back();
  lock.unlock();
  add(std::move(connection), std::move(permit));
}

std::optional<Frame> LaneSet::open() {
  if (has_any(Lane::State::open)) return std::nullopt;
  if (const std::lock_guard lock(mutex_); std::exchange(seconds_waited_, seconds_waited_.value_or(0)))
    return std::nullopt;
  return config_.dial ? Message{.type = Message::Type::wanted}.to_frame() : offer();
}

std::optional<Frame> LaneSet::on_note(const Frame& note) {
  const bool is_offer = Message::of(note).type == Message::Type::offer;
  require_sound(is_offer == static_cast<bool>(config_.dial));
  if (!is_offer) return offer();
  dial(note);
  return std::nullopt;
}

// Both ends may want lanes at once, and only one offer must come of that.
std::optional<Frame> LaneSet::offer() {
  const std::lock_guard lock(mutex_);
  const auto is_live = [](const Entry& each) { return each.lane->state() <= Lane::State::open; };
  if (!offered_.empty() || std::ranges::any_of(entries_, is_live)) return std::nullopt;
  seconds_waited_ = seconds_waited_.value_or(0);
  const std::size_t count = std::min(kLanesPerInterface * (1 + config_.further_endpoints.size()), kMostLanes);
  for (std::shared_ptr<void> permit; offered_.size() != count && (permit = config_.threads->take_permit());)
    offered_.push_back(std::move(permit));
  Frame note = Message{.type = Message::Type::offer, .size = offered_.size()}.to_frame();
  for (const Endpoint& endpoint : config_.further_endpoints) {
    const std::string line = endpoint.host + ' ' + std::to_string(endpoint.port) + '\n';
    note.head.append(std::as_bytes(std::span(line)));
  }
  return note;
}

void LaneSet::dial(const Frame& offer) {
  std::vector endpoints = {config_.dialled};
  std::istringstream lines(std::string(reinterpret_cast<const char*>(offer.head.data()), offer.head.size()));
  lines.ignore(sizeof(Message));
  for (Endpoint each; lines >> each.host >> each.port;) endpoints.push_back(each);
  for (std::size_t i = 0; i != std::min<std::uint64_t>(Message::of(offer).size, kMostLanes); ++i) {
    const std::shared_ptr<void> permit = config_.threads->take_permit();
    if (!permit) return;
    config_.dial(endpoints[i % endpoints.size()],
                 [weak = weak_from_this(), permit](std::unique_ptr<Connection> connection) {
                   if (const auto self = weak.lock(); self && connection)
                     self->add(std::move(connection), permit);
                 });
  }
}

void LaneSet::add(std::unique_ptr<Connection> connection, std::shared_ptr<void> permit) noexcept try {
  const std::lock_guard lock(mutex_);
  if (is_closed_) return;
  const Entry entry{
      std::make_shared<Lane>(std::move(connection), exchange_, std::move(permit), config_.timeout),
      &config_.threads->least_busy()};
  entries_.reserve(entries_.size() + 1);
  entry.thread->add(entry.lane);
  entries_.push_back(entry);
  seconds_waited_.reset();
  seconds_idle_ = 0;
} catch (const std::exception&) {
  // The connection does without this one.
}

void LaneSet::trim(bool is_idle) {
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_, [](const Entry& each) { return each.lane->state() == Lane::State::ended; });
  if (seconds_waited_ && ++*seconds_waited_ == kSecondsUntilAskingAgain) seconds_waited_.reset();
  if (entries_.empty() && !seconds_waited_) offered_.clear();
  seconds_idle_ = is_idle ? seconds_idle_ + 1 : 0;
  if (seconds_idle_ < kSecondsUntilParting || entries_.empty()) return;
  offered_.clear();
  for (const Entry& each : entries_) {
    each.lane->part();
    each.thread->wake();
  }
}

bool LaneSet::is_refused() {
  const std::lock_guard lock(mutex_);
  return seconds_waited_ >= kSecondsUntilRefused;
}

bool LaneSet::has_any(Lane::State at_most) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(entries_, [&](const Entry& each) { return each.lane->state() <= at_most; });
}

bool LaneSet::has_open() {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(entries_,
                             [](const Entry& each) { return each.lane->state() == Lane::State::open; });
}

std::vector<std::string> LaneSet::names() {
  std::vector<std::string> names;
  for (const Entry& each : entries()) {
    if (each.lane->state() == Lane::State::open) names.push_back(each.lane->name());
  }
  return names;
}

void LaneSet::wake() noexcept {
  const std::lock_guard lock(mutex_);
  for (auto each = entries_.begin(); each != entries_.end(); ++each) {
    if (std::ranges::find(entries_.begin(), each, each->thread, &Entry::thread) == each) each->thread->wake();
  }
}

void LaneSet::detach(std::uint64_t id) {
  for (const Entry& each : entries()) each.lane->detach(id);
}

void LaneSet::close() noexcept {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  offered_.clear();
  for (const Entry& each : std::exchange(entries_, {})) {
    each.lane->close();
    each.thread->wake();
  }
}

std::vector<LaneSet::Entry> LaneSet::entries() {
  const std::lock_guard lock(mutex_);
  return entries_;
}

}  // namespace tensorcall::transport::lanes
