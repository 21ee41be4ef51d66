#include "agents/relay/download.h"

namespace tensorcall::agents::relay {

constexpr int kTicksUntilAllArePinged = 3;

Download::Download(rpc::RelayedRequest request, Manifest manifest, std::shared_ptr<Copy> copy,
                   FindLink find_link, std::shared_ptr<SilentRelays> silent)
    : request_(std::move(request)),
      manifest_(std::move(manifest)),
      copy_(std::move(copy)),
      find_link_(std::move(find_link)),
      silent_(std::move(silent)) {}

bool Download::on_chunk(std::size_t index, const Bytes& bytes) {
  has_news_ = true;
  if (copy_->store(index, bytes.buffer().bytes())) finish();
  return !has_ended_;
}

// A source that answers a ping may be waiting for its own, and sees to that itself. If it is slow to answer,
// the later ones are pinged too, so that the waits for several that are out of reach do not add up.
bool Download::tick() {
  if (!request_.link->incoming().relayed().is_awaited(request_.id) && !has_ended_)
    fail({rpc::Failure::Kind::expired, "its own call has ended"});
  if (has_ended_) return false;
  std::unique_lock lock(mutex_);
  const auto following = following_;
  const std::size_t attempt = attempts_ - 1;
  lock.unlock();
  if (has_news_.exchange(false) || !following || attempt >= manifest_.sources.size()) {
    pings_.clear();
    ticks_unanswered_ = 0;
    return true;
  }
  pings_.resize(manifest_.sources.size());
  const bool is_given_up = is_silent(attempt);
  for (std::size_t later = attempt + 1; later != pings_.size(); ++later) {
    if (pings_[later] || ticks_unanswered_ >= kTicksUntilAllArePinged) is_silent(later);
  }
  detail::Ref<rpc::Call>& ping = pings_[attempt];
  if (is_given_up) {
    following->cancel();
  } else if (ping && ping->ready() && !ping->find_error()) {
    ping = {};
    ticks_unanswered_ = 0;
  } else {
    ++ticks_unanswered_;
  }
  return true;
}

// Pings that source, unless it has been pinged.
bool Download::is_silent(std::size_t attempt) {
  detail::Ref<rpc::Call>& ping = pings_[attempt];
  if (const auto link = ping ? nullptr : find_link_(manifest_.sources[attempt].rank))
    ping = call(link, kPing, kSilenceTimeout);
  if (!ping || !ping->ready() || !ping->find_error()) return false;
  silent_->add(ping->link->peer_incarnation());
  return true;
}

// Each attempt starts when the call of the one before it has ended.
void Download::follow_next(std::size_t attempt, const std::string& reason) try {
  const std::optional<std::size_t> first = copy_->first_missing();
  if (!first) return;
  const Duration left = core::time_until(request_.deadline);
  if (left <= Duration::zero())
    return fail(
        {rpc::Failure::Kind::timed_out, "it timed out before its arguments had arrived, and did not run"});
  if (attempt > manifest_.sources.size())
    return fail({rpc::Failure::Kind::lost, "its arguments did not arrive, and it did not run: " + reason});
  const bool is_root = attempt == manifest_.sources.size();
  const auto link = is_root ? request_.link : find_link_(manifest_.sources[attempt].rank);
  if (!link || (!is_root && silent_->contains(link->peer_incarnation())))
    return follow_next(attempt + 1, reason);
  const auto following =
      call(link, kFollow, left, manifest_.id.origin,
           is_root ? manifest_.root_number : manifest_.sources[attempt].number, manifest_.id.number, *first);
  {
    const std::lock_guard lock(mutex_);
    attempts_ = attempt + 1;
    following_ = following;
  }
  following->on_end(detail::make_task(
      [self = shared_from_this(), attempt, following] { self->on_source_end(attempt, *following); }));
} catch (const std::exception& error) {
  fail({rpc::Failure::Kind::lost, error.what()});
}

void Download::on_source_end(std::size_t attempt, rpc::Call& call) {
  std::string reason;
  try {
    reason = call.link->peer() + " says that " + call.take().as<std::string>();
  } catch (const std::exception& error) {
    reason = error.what();
  }
  if (attempt < manifest_.sources.size() && copy_->first_missing())
    call.link->engine().logger().log(LogLevel::info, "a relayed value takes another way: {}", reason);
  follow_next(attempt + 1, reason);
}

void Download::finish() try {
  std::optional<Frame::Parts> parts = copy_->release();
  if (!parts) return;
  has_ended_ = true;
  call(request_.link, kDone, kSilenceTimeout, manifest_.root_number, manifest_.id.number);
  request_.link->incoming().relayed().complete(request_.id, std::move(*parts));
} catch (const std::exception& error) {
  fail({rpc::Failure::Kind::overloaded, error.what()});
}

void Download::fail(const rpc::Failure& failure) {
  has_ended_ = true;
  copy_->close("it has given up the value");
  request_.link->incoming().relayed().refuse(request_.id, failure);
  std::unique_lock lock(mutex_);
  const auto following = following_;
  lock.unlock();
  if (following) following->cancel();
}

}  // namespace tensorcall::agents::relay
