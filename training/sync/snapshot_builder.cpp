#include "training/sync/snapshot_builder.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "training/condition.h"
#include "training/service.h"

namespace tensorcall::training {
namespace {

// A small model keeps its last version, and its changes, for the price of this much.
constexpr std::size_t kLeastBudget = 4 << 20;
// Each version adds one, also if nothing has changed.
constexpr std::size_t kMostSteps = 64;

std::size_t memory_of_machine() noexcept {
  return static_cast<std::size_t>(::sysconf(_SC_PHYS_PAGES)) * static_cast<std::size_t>(::getpagesize());
}

}  // namespace

SnapshotBuilder::SnapshotBuilder(std::shared_ptr<const Snapshot> before, Stamp stamp, History& history,
                                 Compression compression, std::size_t kept, std::function<void()> withdraw)
    : before_(before ? std::move(before) : std::make_shared<Snapshot>()),
      history_(history),
      compression_(compression),
      kept_(std::max(kept, kLeastBudget)),
      withdraw_(std::move(withdraw)) {
  next_->stamp = stamp;
  next_->layout.reserve(before_->layout.size());
  next_->entries.reserve(before_->entries.size());
  next_->chunks.reserve(before_->chunks.size());
  history_.steps.emplace_back();
}

void SnapshotBuilder::add(const TensorDict& bucket) {
  Weights weights(bucket);
  const std::vector<Job> jobs = lay_out(bucket);
  struct Jobs {
    std::vector<const Job*> jobs;
    std::vector<const Place*> places;

    void add(const Job& job) {
      jobs.push_back(&job);
      places.push_back(&job.place);
    }
  };
  Jobs on_device;
  for (const Job& job : jobs) {
    if (job.old != nullptr && weights.is_computed_on(job.place)) on_device.add(job);
  }
  const auto base_of = [&](std::size_t i) { return (*on_device.jobs[i]->old)->bytes(); };
  weights.compare(on_device.places, base_of, [&](std::size_t i, Bytes delta) {
    patch(*on_device.jobs[i], base_of(i), std::move(delta));
  });
  Jobs on_host;
  for (const Job& job : jobs) {
    if (!next_->chunks[job.slot]) on_host.add(job);
  }
  weights.scan(on_host.places, [&](std::size_t i, std::span<const std::byte> now, SparseEncoder& encoder) {
    take(*on_host.jobs[i], weights.tensor(on_host.jobs[i]->place).dtype(), now, encoder);
  });
}

std::shared_ptr<const Snapshot> SnapshotBuilder::finish(Value metadata) && {
  const std::uint64_t number = next_->stamp.number;
  const bool has_new_layout =
      next_->layout.size() != before_->layout.size() ||
      std::ranges::any_of(next_->entries, [&](const auto& entry) { return entry.placed == number; });
  if (has_new_layout) require_distinct_names(next_->layout);
  const bool has_new_metadata = before_->stamp.number == 0 || metadata != before_->metadata;
  next_->metadata = std::move(metadata);
  next_->metadata_changed = has_new_metadata ? number : before_->metadata_changed;
  next_->described = has_new_layout || has_new_metadata ? number : before_->described;
  history_.steps.back().bytes += room_.size();
  history_.bytes += room_.size();
  for (; history_.steps.size() > kMostSteps; history_.steps.pop_front())
    history_.bytes -= history_.steps.front().bytes;
  return next_;
}

// A named tensor is found by its name, and one of a list by its index.
std::optional<std::size_t> SnapshotBuilder::find_origin(const Form& form, std::size_t index) {
  const Layout& old = before_->layout;
  if (index < old.size() && old[index] == form) return index;
  if (form.name.empty()) return std::nullopt;
  for (std::size_t i = old_indices_.empty() ? 0 : old.size(); i != old.size(); ++i)
    old_indices_[old[i].name] = i;
  const auto found = old_indices_.find(form.name);
  return found != old_indices_.end() && old[found->second] == form ? std::optional(found->second)
                                                                   : std::nullopt;
}

std::vector<SnapshotBuilder::Job> SnapshotBuilder::lay_out(const TensorDict& bucket) {
  Layout forms = layout_of(bucket);
  for (const Form& form : forms) next_->bytes += form.tied_to ? 0 : std::min(form.nbytes(), SIZE_MAX >> 20);
  if (next_->bytes > before_->bytes && next_->bytes > memory_of_machine()) throw std::bad_alloc();
  std::vector<Job> jobs;
  jobs.reserve(forms.size());
  const std::size_t first = next_->layout.size();
  for (std::size_t i = 0; i != forms.size(); ++i) {
    if (forms[i].tied_to) *forms[i].tied_to += first;
    const std::optional<std::size_t> origin = find_origin(forms[i], first + i);
    next_->entries.push_back({origin == first + i ? before_->entries[first + i].placed : next_->stamp.number,
                              next_->chunks.size()});
    const Form& form = next_->layout.emplace_back(std::move(forms[i]));
    const Chunks chunks(form);
    for (std::size_t chunk = 0; chunk != chunks.size() && !form.tied_to; ++chunk) {
      jobs.push_back({{i, chunks[chunk]},
                      origin ? &before_->chunks[before_->entries[*origin].first_chunk + chunk] : nullptr,
                      next_->chunks.size()});
      next_->chunks.emplace_back();
    }
  }
  return jobs;
}

void SnapshotBuilder::take(const Job& job, DType dtype, std::span<const std::byte> now,
                           SparseEncoder& encoder) {
  if (job.old == nullptr) {
    next_->chunks[job.slot] = std::make_shared<Chunk>(history_.memory->copy_of(now), next_->stamp.number);
    return;
  }
  Buffer base = (*job.old)->bytes();
  std::optional<Bytes> delta = encoder.compare(base.bytes(), now);
  delta ? patch(job, std::move(base), std::move(*delta)) : replace(job, dtype, std::move(base), now);
}

void SnapshotBuilder::patch(const Job& job, Buffer base, Bytes delta) {
  Chunk& old = **job.old;
  next_->chunks[job.slot] =
      delta.empty() ? *job.old
                    : Chunk::patch(old, std::move(base), next_->stamp.number,
                                   remember(old, {Encoding::sparse, std::move(delta)}), *history_.memory);
}

void SnapshotBuilder::replace(const Job& job, DType dtype, Buffer base, std::span<const std::byte> now) {
  Chunk& old = **job.old;
  std::unique_lock lock(mutex_);
  if ((replaced_bytes_ += now.size()) > kept_ && withdraw_) std::exchange(withdraw_, {})();
  const bool compresses = compression_.is_worth_trying();
  lock.unlock();
  // The user's memory is read once, so that the delta and the digest agree even if that is being written to.
  Buffer own;
  std::shared_ptr<const Change> change;
  if (compresses) {
    own = Buffer::copy_of(now);
    now = own.bytes();
    const Clock::time_point start = Clock::now();
    std::optional<EncodedBlock> delta = encode_delta(dtype, Bytes::view(base.bytes()), Bytes::view(now));
    lock.lock();
    compression_.on_tried(delta ? now.size() - delta->bytes.size() : 0,
                          std::chrono::duration<double>(Clock::now() - start).count());
    lock.unlock();
    if (delta) change = remember(old, std::move(*delta));
  }
  if (before_.use_count() == 1 && job.old->use_count() == 1) old.drop_bytes();
  if (base.storage()->unique()) {
    std::memcpy(base.data(), now.data(), now.size());
  } else {
    base = history_.memory->copy_of(now);
  }
  next_->chunks[job.slot] = std::make_shared<Chunk>(std::move(base), next_->stamp.number, change);
}

// A version's deltas come and go together. On the heap, each thread's share of them would leave gaps.
Bytes SnapshotBuilder::packed(const Bytes& delta) {
  const std::size_t slab = std::min<std::size_t>(before_->bytes / 256, 1 << 20);
  if (delta.size() > slab / 8) return delta;
  std::unique_lock lock(mutex_);
  if (room_.size() < delta.size()) room_ = history_.memory->allocate(slab);
  Buffer own = room_.slice(0, delta.size());
  room_ = room_.slice(delta.size(), room_.size() - delta.size());
  lock.unlock();
  std::memcpy(own.data(), delta.data(), delta.size());
  return Bytes(std::move(own));
}

std::shared_ptr<const Change> SnapshotBuilder::remember(const Chunk& old, EncodedBlock delta) {
  delta.bytes = packed(delta.bytes);
  const std::size_t bytes = delta.bytes.size() + sizeof(Change);
  const std::lock_guard lock(mutex_);
  History::Step& step = history_.steps.back();
  step.changes.push_back(std::make_shared<Change>(Change{old.since(), std::move(delta), old.change()}));
  step.bytes += bytes;
  history_.bytes += bytes;
  const std::size_t budget = std::max(before_->bytes / 7, kLeastBudget);
  for (; history_.bytes > budget && history_.steps.size() > 1; history_.steps.pop_front())
    history_.bytes -= history_.steps.front().bytes;
  return step.changes.back();
}

}  // namespace tensorcall::training
