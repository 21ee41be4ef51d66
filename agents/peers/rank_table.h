// An item for each rank that has been seen. Finding one takes no lock, and an item stays until the table
// goes. Thread-safe, with one writer.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "agents/config/validate_options.h"

namespace tensorcall::agents {

template <class Item>
class RankTable {
 public:
  // Null if there is none. Acquire: pairs with the release in `add`.
  Item* find(std::int64_t rank) const noexcept {
    if (rank < 0 || rank >= kMaxWorldSize) return nullptr;
    const Page* page = index_[rank / kPageSize].load(std::memory_order_acquire);
    return page != nullptr ? (*page)[rank % kPageSize].load(std::memory_order_acquire) : nullptr;
  }

  // For a rank that has no item. `fill` gets the new item before any other thread can find it.
  template <class Fill>
  void add(int rank, Fill fill) {
    std::atomic<Page*>& page = index_.at(rank / kPageSize);
    if (page == nullptr)
      page.store(pages_.emplace_back(std::make_unique<Page>()).get(), std::memory_order_release);
    Item& item = *items_.emplace_back(std::make_unique<Item>());
    fill(item);
    (*page)[rank % kPageSize].store(&item, std::memory_order_release);
  }

 private:
  static constexpr std::int64_t kPageSize = 256;
  using Page = std::array<std::atomic<Item*>, kPageSize>;

  std::array<std::atomic<Page*>, kMaxWorldSize / kPageSize> index_{};
  std::vector<std::unique_ptr<Page>> pages_;
  std::vector<std::unique_ptr<Item>> items_;
};

}  // namespace tensorcall::agents
