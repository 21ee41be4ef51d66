#include "training/sync/replica.h"

#include <algorithm>

#include <tensorcall/detail/backoff.h>

#include "training/condition.h"
#include "training/mean.h"

namespace tensorcall::training {
namespace {

using namespace std::chrono_literals;

// A smaller update is sent without asking for room.
constexpr std::uint64_t kOfferFrom = 256 << 10;

}  // namespace

Version Replica::pull(std::uint64_t after) {
  const std::shared_ptr<const Snapshot> old = held();
  const Patch patch = get(old->stamp, after);
  const auto next = std::make_shared<const Snapshot>(old->patched(patch));
  if (patch.follows_missed_round) has_missed_a_round_ = true;
  std::unique_lock lock(mutex_);
  // Another thread may have got a later one meanwhile.
  if (next->stamp.epoch != held_->stamp.epoch || next->stamp.number > held_->stamp.number) {
    std::erase_if(unsent_, [&](const auto& each) {
      return each.first >= patch.count || patch.forms.contains(each.first);
    });
    held_ = next;
  }
  lock.unlock();
  return {next->stamp.number, next->copy()};
}

bool Replica::push(const Version& trained, double weight) {
  require_weight(weight);
  std::unique_lock turn(feedback_mutex_, std::defer_lock);
  if (options_.lossy == Lossy::top_k) turn.lock();
  const std::shared_ptr<const Snapshot> base = held();
  if (base->stamp.number == 0 || trained.number == 0)
    misuse("an update to {} starts from a version of it: pull first", service_.title());
  if (trained.number != base->stamp.number) return false;
  require_layout(trained.model, base->layout, service_.title());

  Unsent unsent;
  if (!upload(base->stamp, weight == 0 ? Changes() : encode(*base, trained.model, unsent), weight))
    return false;
  const std::lock_guard lock(mutex_);
  for (auto& [index, rest] : unsent) {
    if (index < held_->layout.size() && held_->layout[index] == base->layout[index])
      unsent_[index] = std::move(rest);
  }
  return true;
}

std::shared_ptr<const Snapshot> Replica::held() {
  const std::lock_guard lock(mutex_);
  return held_;
}

Patch Replica::get(Stamp held, std::uint64_t after) const {
  try {
    try {
      return service_.call<Patch>(options_.server, verb::kGet, held, after);
    } catch (const UnknownFunctionError&) {
      service_.await_description(options_.server);
      return service_.call<Patch>(options_.server, verb::kGet, held, after);
    }
  } catch (const TimeoutError& error) {
    throw TimeoutError(
        fmt::format("no version of {} later than {} came: {}", service_.title(), after, error.what()));
  }
}

Changes Replica::encode(const Snapshot& base, const TensorDict& model, Unsent& unsent) {
  Changes changes;
  for (std::size_t i = 0; i != base.layout.size(); ++i) {
    const Form& form = base.layout[i];
    const Bytes now = bytes_of(model.tensors[i].second);
    if (form.tied_to) {
      if (now == bytes_of(model.tensors[*form.tied_to].second)) continue;
      misuse("{} and {} differ in this update, but were published as one tensor",
             base.layout[*form.tied_to].title(*form.tied_to), form.title(i));
    }
    if (now == base.elements[i]) continue;

    std::unique_lock lock(mutex_);
    const auto found = unsent_.find(i);
    const bool has_rest = found != unsent_.end() && std::ssize(found->second) == form.numel();
    std::vector<float> rest = has_rest ? found->second : std::vector<float>();
    lock.unlock();
    std::optional<Encoded> encoded = encode_lossy(form, base.elements[i], now, options_, rest);
    if (!rest.empty()) unsent[i] = std::move(rest);
    if (!encoded && options_.compress) encoded = encode_delta(form, base.elements[i], now);
    changes[i] = encoded.value_or(Encoded{Encoding::plain, now});
  }
  return changes;
}

bool Replica::upload(Stamp base, const Changes& changes, double weight) const {
  std::uint64_t bytes = 0;
  for (const auto& [index, change] : changes) bytes += change.bytes.size();
  const Clock::time_point deadline = deadline_after(service_.agent().options().call_timeout);
  for (detail::Backoff backoff(2ms, 200ms); bytes >= kOfferFrom;) {
    const auto admission = service_.call<Admission>(options_.server, verb::kOffer, base, bytes);
    if (admission == Admission::late) return false;
    if (admission == Admission::send) break;
    if (Clock::now() >= deadline)
      throw TimeoutError(
          fmt::format("the server of {} had no room for this update in time", service_.title()));
    pause(backoff.next());
  }
  return service_.call<bool>(options_.server, verb::kPut, base, changes, weight);
}

}  // namespace tensorcall::training
