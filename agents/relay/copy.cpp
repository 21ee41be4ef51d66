#include "agents/relay/copy.h"

#include <algorithm>

namespace tensorcall::agents::relay {
namespace {

// Chunks that may be on their way to one follower.
constexpr int kChunkWindow = 32;

}  // namespace

void Copy::open_as_root(Chunks chunks) {
  const Lock lock(mutex_);
  chunks_ = std::make_unique<Chunks>(std::move(chunks));
  is_root_ = true;
}

bool Copy::open(const Chunks& chunks, std::uint32_t followers) {
  const Lock lock(mutex_);
  if (chunks_ || close_reason_) return false;
  chunks_ = std::make_unique<Chunks>(chunks);
  expected_ = followers - std::min<std::size_t>(followers, followers_.size());
  deadline_ = core::after(kSilenceTimeout);
  return true;
}

void Copy::add_follower(detail::Ref<rpc::Answer> answer, std::uint64_t number, std::size_t first) {
  Lock lock(mutex_);
  const auto follower = std::make_shared<Follower>(Follower{std::move(answer), number, first});
  followers_.push_back(follower);
  if (expected_ != 0) --expected_;
  if (close_reason_) return dismiss(lock, follower, *close_reason_);
  advance(std::move(lock));
}

bool Copy::store(std::size_t index, std::span<const std::byte> bytes) {
  Lock lock(mutex_);
  if (!chunks_ || !chunks_->store(index, bytes)) return false;
  const bool is_complete = chunks_->is_complete();
  advance(std::move(lock));
  return is_complete;
}

std::optional<std::size_t> Copy::first_missing() {
  const Lock lock(mutex_);
  return chunks_ && !chunks_->is_complete() ? std::optional(chunks_->first_missing()) : std::nullopt;
}

std::optional<Frame::Parts> Copy::release() {
  Lock lock(mutex_);
  if (!chunks_) return std::nullopt;
  std::size_t first = expects_followers() ? 0 : chunks_->count();
  for (const auto& follower : followers_) first = std::min(first, follower->next);
  Frame::Parts parts = chunks_->release(first);
  is_released_ = true;
  advance(std::move(lock));
  return parts;
}

void Copy::close(const std::string& reason) {
  Lock lock(mutex_);
  close(lock, reason);
}

bool Copy::tick(core::Time now) {
  Lock lock(mutex_);
  if (close_reason_) return now < deadline_;
  if (now >= deadline_) {
    expected_ = 0;
    if (!chunks_) close(lock, "it has no such value");
  }
  for (const auto& follower : std::vector(followers_)) {
    if (follower->answer->cancelled()) dismiss(lock, follower, "the call has ended");
  }
  advance(std::move(lock));
  return true;
}

void Copy::advance(Lock lock) {
  while (chunks_ && step(lock)) {
  }
  if (is_released_ && followers_.empty() && !expects_followers()) close(lock, "it has passed the value on");
}

// Returns false if there is nothing to do. Otherwise it has let go of the lock meanwhile.
bool Copy::step(Lock& lock) {
  const std::vector<std::size_t>& arrivals = chunks_->arrivals();
  for (const auto& follower : followers_) {
    while (follower->next != arrivals.size() && arrivals[follower->next] < follower->first) ++follower->next;
    if (follower->next != arrivals.size() && follower->unacknowledged != kChunkWindow) {
      send(lock, follower, arrivals[follower->next++]);
      return true;
    }
    if (follower->next == chunks_->count() && follower->unacknowledged == 0) {
      dismiss(lock, std::shared_ptr(follower), "it has sent all");
      return true;
    }
  }
  return false;
}

void Copy::send(Lock& lock, std::shared_ptr<Follower> follower, std::size_t index) try {
  Buffer chunk = chunks_->read(index);
  if (chunk.size() == 0) return dismiss(lock, follower, "it has passed the value on");
  ++follower->unacknowledged;
  lock.unlock();
  const rpc::Answer& answer = *follower->answer;
  const auto sent = call(answer.link().shared_from_this(), kChunk, answer.remaining(), origin_,
                         follower->number, index, Bytes(std::move(chunk)));
  sent->on_end(detail::make_task(
      [self = shared_from_this(), follower, sent] { self->on_acknowledged(follower, *sent); }));
  lock.lock();
} catch (const std::exception& error) {
  if (!lock) lock.lock();
  dismiss(lock, follower, error.what());
}

void Copy::on_acknowledged(const std::shared_ptr<Follower>& follower, rpc::Call& call) {
  std::optional<std::string> failure;
  try {
    if (!call.take().as<bool>()) failure = "no more is wanted";
  } catch (const std::exception& error) {
    failure = error.what();
  }
  Lock lock(mutex_);
  --follower->unacknowledged;
  if (failure) dismiss(lock, follower, *failure);
  advance(std::move(lock));
}

void Copy::dismiss(Lock& lock, const std::shared_ptr<Follower>& follower, const std::string& reason) {
  if (std::erase(followers_, follower) == 0) return;
  const Value text = detail::to_value(reason);
  lock.unlock();
  follower->answer->reply(text, detail::Guard::none);
  lock.lock();
}

// The buffers may have a user's deleters, which must not run under the lock.
void Copy::close(Lock& lock, const std::string& reason) {
  if (close_reason_) return;
  close_reason_ = reason;
  deadline_ = core::after(kSilenceTimeout);
  std::unique_ptr<Chunks> chunks = std::move(chunks_);
  lock.unlock();
  chunks.reset();
  lock.lock();
  while (!followers_.empty()) dismiss(lock, std::shared_ptr(followers_.back()), reason);
}

}  // namespace tensorcall::agents::relay
