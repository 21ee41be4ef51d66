#include "training/sync/plan.h"

#include <algorithm>

#include <fmt/format.h>

namespace tensorcall::training {
namespace {

template <class... Args>
[[noreturn]] void misfit(fmt::format_string<Args...> format, Args&&... args) {
  throw SerializationError("the published model does not fit into this one: " +
                           fmt::format(format, std::forward<Args>(args)...));
}

bool comes_before(const Piece& a, const Piece& b) noexcept {
  return a.tensor != b.tensor ? a.tensor < b.tensor : a.box < b.box;
}

}  // namespace

Plan::Plan(Catalog& catalog, const Layout& targets, bool is_strict)
    : targets_(targets), stand_ins_(targets.size()) {
  std::vector<bool> is_taken(catalog.size());
  shares_.reserve(targets.size());
  const auto first_of_tie = [&](std::size_t entry) {
    const Catalog::Holding& holding = catalog.holdings(entry)[0];
    const std::optional<std::size_t> first = holding.form->tied_to;
    if (!first) return entry;
    return catalog.find((*catalog.listing(holding.source).layout)[*first], *first).value_or(entry);
  };
  bool has_slices = false;
  for (std::size_t i = 0; i != targets.size(); ++i) {
    const Form& target = targets[i];
    const std::optional<std::size_t> entry = catalog.find(target, i);
    if (!entry) continue;
    if (std::optional<std::size_t>& stand_in = stand_ins_[target.tied_to.value_or(i)]; !stand_in)
      stand_in = i;
    const Form& form = *catalog.holdings(*entry)[0].form;
    if (form.dtype != target.dtype || form.full_shape() != target.full_shape())
      misfit("it has {}, where this one has {}", form.in_words(i), target.in_words(i));
    is_taken[first_of_tie(*entry)] = true;
    has_slices = has_slices || target.slice;
    add(i, catalog.holdings(*entry));
  }
  const bool takes_any = std::find(is_taken.begin(), is_taken.end(), true) != is_taken.end();
  for (std::size_t i = 0; i != targets.size(); ++i) {
    stand_ins_[i] = stand_ins_[targets[i].tied_to.value_or(i)];
    if (!stand_ins_[i] && (is_strict || !takes_any)) misfit("it lacks {}", targets[i].title(i));
  }
  std::size_t left_out = 0;
  while (left_out != catalog.size() && is_taken[first_of_tie(left_out)]) ++left_out;
  if (is_strict && left_out != catalog.size())
    misfit("this one lacks {}. To take only some tensors, set strict to false",
           catalog.holdings(left_out)[0].form->title(left_out));
  select(catalog, catalog.sources() == 1 && !has_slices && left_out == catalog.size());
}

void Plan::add(std::size_t target, const Catalog::Holdings& holdings) {
  const Form& form = targets_[target];
  const Box wanted = Box::of_slice(form);
  std::int64_t found = 0;
  for (const Catalog::Holding& holding : holdings) {
    const Box held = Box::of_slice(*holding.form);
    const std::optional<Box> both = intersect(wanted, held);
    if (!both) continue;
    found += both->numel();
    shares_.push_back({target,
                       holding.source,
                       {holding.form->tied_to.value_or(holding.tensor), both->relative_to(held.start)},
                       held.relative_to(wanted.start).start});
  }
  if (found != wanted.numel())
    misfit(
        "its publishers hold only {} of the {} elements of {}. List every rank that holds a shard as a "
        "server",
        found, wanted.numel(), form.title(target));
}

void Plan::select(const Catalog& catalog, bool is_everything) {
  selections_.resize(catalog.sources());
  if (is_everything) return;
  for (Selection& selection : selections_) selection.emplace();
  for (const Share& share : shares_) selections_[share.source]->push_back(share.piece);
  for (Selection& selection : selections_) {
    std::ranges::sort(*selection, comes_before);
    selection->erase(std::unique(selection->begin(), selection->end()), selection->end());
  }
}

std::optional<std::vector<Plan::Share>> Plan::shares_to_copy() const {
  const auto shares_of = [&](std::size_t target) {
    return std::span(std::ranges::lower_bound(shares_, target, {}, &Share::target),
                     std::ranges::upper_bound(shares_, target, {}, &Share::target));
  };
  const auto is_same = [](const Share& a, const Share& b) {
    return a.source == b.source && a.piece == b.piece;
  };
  std::vector<Share> shares;
  shares.reserve(shares_.size());
  for (const Share& share : shares_) {
    const std::size_t first = stand_ins_[share.target].value_or(share.target);
    if (first == share.target) {
      shares.push_back(share);
    } else if (!std::ranges::equal(shares_of(share.target), shares_of(first), is_same)) {
      return std::nullopt;
    }
  }
  return shares;
}

std::vector<Landing> Plan::landings(const Listings& listings) const {
  std::vector<Landing> all;
  all.reserve(shares_.size());
  for (const Share& share : shares_) {
    const Listing& listing = *listings[share.source];
    const Selection& pieces = listing.selection;
    const std::size_t piece =
        pieces ? std::ranges::lower_bound(*pieces, share.piece, comes_before) - pieces->begin()
               : share.piece.tensor;
    const Blocks& blocks = *listing.blocks;
    for (std::size_t block = blocks.first_of(piece); block != blocks.end_of(piece); ++block)
      all.push_back({share.source, block, {share.target, blocks[block].box.placed_at(share.shift)}});
  }

  const auto target_of = [](const Landing& landing) { return landing.place.tensor; };
  const auto contents = [&](std::size_t target) {
    std::map<Box, Digest> by_box;
    for (const Landing& landing : std::span(std::ranges::lower_bound(all, target, {}, target_of),
                                            std::ranges::upper_bound(all, target, {}, target_of)))
      by_box[landing.place.box] = listings[landing.source]->digests[landing.block];
    return by_box;
  };
  for (std::size_t i = 0; i != targets_.size(); ++i) {
    const std::optional<std::size_t> first = stand_ins_[i];
    if (first && first != i && !contents(i).empty() && contents(i) != contents(*first))
      misfit("{} and {} share their memory here, and differ there", targets_[*first].title(*first),
             targets_[i].title(i));
  }
  std::erase_if(all,
                [&](const Landing& landing) { return stand_ins_[target_of(landing)] != target_of(landing); });
  return all;
}

}  // namespace tensorcall::training
