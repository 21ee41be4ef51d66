#include "training/sync/catalog.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace tensorcall::training {

Catalog::Catalog(std::vector<const Listing*> listings) : listings_(std::move(listings)) {
  const Layout& first = *listings_.front()->layout;
  entries_.resize(first.size());
  for (std::size_t i = 0; i != first.size(); ++i) entries_[i].push_back({0, i, &first[i]});
  if (sources() == 1) return;
  for (std::size_t source = 1; source != sources(); ++source) merge(source);
  for (std::size_t entry = 0; entry != size(); ++entry) choose_among_replicas(entry);
}

void Catalog::merge(std::size_t source) {
  const Layout& layout = *listings_[source]->layout;
  for (std::size_t i = 0; i != layout.size(); ++i) {
    const Form& form = layout[i];
    const std::size_t entry = find(form, i).value_or(size());
    if (entry == size()) {
      entries_.emplace_back();
      by_name_.emplace(form.name, entry);
    } else if (const Form& other = *entries_[entry][0].form;
               other.dtype != form.dtype || other.full_shape() != form.full_shape()) {
      misuse("one publisher has {}, and another has {}", other.in_words(i), form.in_words(i));
    }
    entries_[entry].push_back({source, i, &form});
  }
}

// Every receiver makes the same choice, so that they can pass on to each other what they get.
void Catalog::choose_among_replicas(std::size_t entry) {
  std::map<Box, Holdings> by_box;
  for (const Holding& holding : entries_[entry]) by_box[Box::of_slice(*holding.form)].push_back(holding);
  entries_[entry].clear();
  for (auto each = by_box.begin(); each != by_box.end(); ++each) {
    const auto& [box, replicas] = *each;
    entries_[entry].push_back(replicas[entry % replicas.size()]);
    for (auto later = std::next(each);
         later != by_box.end() && later->first.start[0] < box.start[0] + box.extent[0]; ++later) {
      if (intersect(box, later->first))
        misuse("the publishers' shards of {} overlap, and are not the same", replicas[0].form->title(entry));
    }
  }
}

Layout Catalog::layout(const ChooseRegion& choose) const {
  Layout layout;
  layout.reserve(size());
  for (const Holdings& holdings : entries_) {
    const Form& form = *holdings[0].form;
    const Shape& whole = form.full_shape();
    if (!choose) {
      layout.push_back({form.name, form.dtype, whole, sources() == 1 ? form.tied_to : std::nullopt});
      continue;
    }
    if (form.name.empty()) misuse("the published model is a list, and slices need names: publish a dict");
    const std::optional<Region> region = choose(form.name, whole);
    if (!region) continue;
    if (!Box{region->offset, region->shape}.lies_within(whole))
      misuse("the region of shape ({}) at ({}) does not lie within {}", fmt::join(region->shape, ", "),
             fmt::join(region->offset, ", "), form.in_words(0));
    layout.push_back({form.name, form.dtype, region->shape, std::nullopt,
                      region->shape != whole ? std::optional(Slice{region->offset, whole}) : std::nullopt});
  }
  return layout;
}

std::optional<std::size_t> Catalog::find(const Form& form, std::size_t index) {
  if (index < size() && entries_[index][0].form->name == form.name) return index;
  if (form.name.empty()) return std::nullopt;
  if (by_name_.empty()) {
    for (std::size_t entry = 0; entry != size(); ++entry)
      by_name_.emplace(entries_[entry][0].form->name, entry);
  }
  const auto found = by_name_.find(form.name);
  return found != by_name_.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace tensorcall::training
