#include "training/embedding/row_index.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace tensorcall::training {

void RowIndex::build(std::span<const std::int64_t> ids, std::int64_t servers) {
  const std::size_t count = find_distinct(ids);
  group(std::span(distinct_).subspan(1, count), servers);
}

// Open addressing. A slot holds a place in `distinct_`, and an empty one holds 0.
std::size_t RowIndex::find_distinct(std::span<const std::int64_t> ids) {
  const int bits = std::bit_width(ids.size() + ids.size() / 2 + 1);
  slots_.assign(std::size_t{1} << bits, 0);
  distinct_.resize(ids.size() + 2);
  places_.resize(ids.size());
  const std::size_t mask = slots_.size() - 1;
  std::uint32_t* const slots = slots_.data();
  std::int64_t* const distinct = distinct_.data();
  Row* const places = places_.data();
  const auto home_of = [bits](std::int64_t id) {
    return (static_cast<std::uint64_t>(id) * 0x9e3779b97f4a7c15) >> (64 - bits);
  };

  // Whether an id is new cannot be predicted, so nothing branches on it: an empty slot leads to the id
  // itself.
  std::uint32_t next = 1;
  for (std::size_t i = 0; i != ids.size(); ++i) {
    const std::int64_t id = ids[i];
    distinct[0] = distinct[next] = id;
    std::size_t slot = home_of(id);
    while (distinct[slots[slot]] != id) slot = (slot + 1) & mask;
    const std::uint32_t is_new = slots[slot] == 0 ? 1 : 0;
    places[i] = (slots[slot] |= next & -is_new) - 1;
    next += is_new;
  }
  return next - 1;
}

void RowIndex::group(std::span<const std::int64_t> distinct, std::int64_t servers) {
  if (servers == 1) {
    rows_.assign(distinct.begin(), distinct.end());
    starts_ = {0, distinct.size()};
    return;
  }
  starts_.assign(servers + 1, 0);
  for (const std::int64_t id : distinct) ++starts_[id % servers + 1];
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  std::vector<std::size_t> next = starts_;
  rows_.resize(distinct.size());
  moved_.resize(distinct.size());
  for (std::size_t i = 0; i != distinct.size(); ++i) {
    moved_[i] = next[distinct[i] % servers]++;
    rows_[moved_[i]] = distinct[i] / servers;
  }
  for (Row& place : places_) place = moved_[place];
}

}  // namespace tensorcall::training
