#include "training/sync/uploader.h"

#include <algorithm>
#include <unordered_map>

#include <tensorcall/detail/backoff.h>

#include "training/mean.h"

namespace tensorcall::training {
namespace {

using namespace std::chrono_literals;

// A smaller update is sent without asking for room.
constexpr std::uint64_t kOfferFrom = 256 << 10;

// The row-major elements. It may be a view.
Bytes bytes_of(const Tensor& tensor) { return Bytes(dense_on_host(tensor, "a model").buffer()); }

// If it has the layout's names in another order.
TensorDict in_order_of(const Layout& layout, TensorDict model) {
  std::unordered_map<std::string_view, std::size_t> indices;
  for (std::size_t i = 0; i != layout.size(); ++i) indices.emplace(layout[i].name, i);
  if (std::ranges::all_of(model.tensors, [&](const auto& each) { return indices.contains(each.first); }))
    std::ranges::stable_sort(model.tensors, {}, [&](const auto& each) { return indices[each.first]; });
  return model;
}

bool is_unchanged(const Listing& base, std::size_t tensor, std::span<const std::byte> elements) {
  for (std::size_t block = base.blocks->first_of(tensor); block != base.blocks->end_of(tensor); ++block) {
    if (digest_of(elements.first(base.size_of(block))) != base.digests[block]) return false;
    elements = elements.subspan(base.size_of(block));
  }
  return true;
}

}  // namespace

bool Uploader::push(const Version& trained, double weight) {
  require_weight(weight);
  std::unique_lock turn(feedback_, std::defer_lock);
  if (options_.lossy == Lossy::top_k) turn.lock();
  Unsent unsent;
  Changes changes;
  const std::optional<Stamp> stamp = replica_.with_base([&](const std::shared_ptr<const Listing>& base,
                                                            const OwnCopy* copy) {
    if (!base || trained.number == 0)
      misuse("an update to {} starts from a version of it: pull first", service_.title());
    if (!base->is_listed())
      misuse("an update to {} cannot start from a version that was read live: use publish", service_.title());
    if (base->selection)
      misuse("an update to {} must be of all of it, and so must the pull", service_.title());
    if (trained.number != base->stamp.number) return std::optional<Stamp>();
    const TensorDict model = in_order_of(*base->layout, trained.model);
    require_layout(model, *base->layout, service_.title());
    if (weight != 0) changes = encode(*base, copy, model, unsent);
    return std::optional(base->stamp);
  });
  if (!stamp || !upload(*stamp, changes, weight)) return false;
  for (auto& [index, rest] : unsent) unsent_[index] = std::move(rest);
  return true;
}

Changes Uploader::encode(const Listing& base, const OwnCopy* copy, const TensorDict& model,
                         Unsent& unsent) const {
  Changes changes;
  const Layout& layout = *base.layout;
  for (std::size_t i = 0; i != layout.size(); ++i) {
    const Form& form = layout[i];
    const Bytes now = bytes_of(model.tensors[i].second);
    if (form.tied_to) {
      if (now == bytes_of(model.tensors[*form.tied_to].second)) continue;
      misuse("{} and {} differ in this update, but were published as one tensor",
             layout[*form.tied_to].title(*form.tied_to), form.title(i));
    }
    if (is_unchanged(base, i, now.buffer().bytes())) continue;
    changes[i] = {Encoding::plain, now};
    if (copy == nullptr) continue;

    const Bytes before = bytes_of(copy->model().tensors[i].second);
    const auto found = unsent_.find(i);
    std::vector<float> rest;
    if (found != unsent_.end() && found->second.form == form) rest = found->second.values;
    std::optional<EncodedBlock> encoded = encode_lossy(form, before, now, options_, rest);
    if (!rest.empty()) unsent[i] = {form, std::move(rest)};
    if (!encoded && options_.compress) encoded = encode_delta(form.dtype, before, now);
    if (encoded) changes[i] = std::move(*encoded);
  }
  return changes;
}

bool Uploader::upload(Stamp base, const Changes& changes, double weight) const {
  std::uint64_t bytes = 0;
  for (const auto& [index, change] : changes) bytes += change.bytes.size();
  const Clock::time_point deadline = deadline_after(service_.agent().options().call_timeout);
  for (detail::Backoff backoff(2ms, 200ms); bytes >= kOfferFrom;) {
    const auto admission = service_.call<Admission>(publisher_, sync_verb::kOffer, base, bytes);
    if (admission == Admission::late) return false;
    if (admission == Admission::send) break;
    if (Clock::now() >= deadline)
      throw TimeoutError(
          fmt::format("the server of {} had no room for this update in time", service_.title()));
    pause(backoff.next());
  }
  return service_.call<bool>(publisher_, sync_verb::kPut, base, changes, weight);
}

}  // namespace tensorcall::training
