#include "training/sync/bucket_pull.h"

#include <algorithm>

namespace tensorcall::training {
namespace {

// A bucket has this much, or one tensor. The relay keeps as much again.
std::size_t bucket_size(std::size_t model_bytes) noexcept {
  return std::clamp<std::size_t>(model_bytes / 12, 1 << 20, 256 << 20);
}

}  // namespace

BucketPull::BucketPull(Replica& replica, const PullOptions& options, bool keeps_copy,
                       const ChooseRegion& choose)
    : replica_(replica) {
  if (keeps_copy || replica.keeps_copy()) {
    std::tie(layout_, listings_) = replica.pull_copy(options, choose);
  } else {
    Replica::Pull& pull = pull_.emplace(replica.open(options));
    layout_ = pull.catalog.layout(choose);
    // Keeping a tensor for the one that is tied to it could cost more than a bucket.
    for (Form& form : layout_) form.tied_to.reset();
    const Plan plan(pull.catalog, layout_, false);
    listings_ = Source::list(pull.sources, plan.selections());
    landings_ = plan.landings(listings_);
  }
  for (const Form& form : layout_) bytes_ += form.nbytes();
}

std::optional<TensorDict> BucketPull::next() {
  if (is_at_end()) return std::nullopt;
  const std::size_t first = next_;
  std::size_t end = first + 1;
  for (std::size_t size = layout_[first].nbytes();
       end != layout_.size() && (size += layout_[end].nbytes()) <= bucket_size(bytes_);) {
    ++end;
  }
  TensorDict bucket = pull_ ? fetch(first, end) : replica_.clone_copy(layout_, listings_, first, end);
  for (const Form& form : std::span(layout_).subspan(first, end - first)) {
    if (form.slice) bucket.slices[form.name] = *form.slice;
  }
  if ((next_ = end) == layout_.size() && pull_) {
    replica_.hold(listings_);
    pull_.reset();
  }
  return bucket;
}

TensorDict BucketPull::fetch(std::size_t first, std::size_t end) {
  const std::span forms = std::span(layout_).subspan(first, end - first);
  TensorDict bucket =
      make_tensors({forms.begin(), forms.end()}, pull_->catalog.metadata(), [](std::size_t, std::byte*) {});
  const auto from = [&](std::size_t tensor) {
    return std::ranges::lower_bound(landings_, tensor, {},
                                    [](const Landing& each) { return each.place.tensor; });
  };
  std::vector<Landing> own(from(first), from(end));
  for (Landing& landing : own) landing.place.tensor -= first;
  PullTarget destination(bucket, listings_, std::move(own));
  replica_.fill(*pull_, destination, bytes_, bucket_size(bytes_));
  return bucket;
}

}  // namespace tensorcall::training
