// The calls that are open on one link, by id. Ids are consecutive, so their low bits are a perfect hash
// nearly all of the time, and chaining through the items' own `next` allocates nothing. It owns none of them.
// Not thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace tensorcall::rpc {

template <class Item>
class IdTable {
 public:
  bool empty() const noexcept { return size_ == 0; }
  std::size_t size() const noexcept { return size_; }

  void insert(Item& item) {
    if (size_ == buckets_.size()) {
      const std::vector<Item*> items = list();
      buckets_.assign(2 * size_, nullptr);
      for (Item* each : items) chain(*each);
    }
    chain(item);
    ++size_;
  }

  // Both return null if there is no such item.
  Item* find(std::uint64_t id) noexcept { return slot_of(id); }
  Item* take(std::uint64_t id) noexcept {
    Item*& slot = slot_of(id);
    if (slot == nullptr) return nullptr;
    --size_;
    return std::exchange(slot, slot->next);
  }

  std::vector<Item*> list() const {
    std::vector<Item*> items;
    items.reserve(size_);
    for (Item* item : buckets_) {
      for (; item != nullptr; item = item->next) items.push_back(item);
    }
    return items;
  }

  // Gives back the room that a burst took.
  void trim() {
    if (empty() && buckets_.size() > kFewest) buckets_ = std::vector<Item*>(kFewest);
  }

 private:
  static constexpr std::size_t kFewest = 16;

  Item*& bucket_of(std::uint64_t id) noexcept { return buckets_[id & (buckets_.size() - 1)]; }
  void chain(Item& item) noexcept { item.next = std::exchange(bucket_of(item.id), &item); }

  Item*& slot_of(std::uint64_t id) noexcept {
    Item** slot = &bucket_of(id);
    while (*slot != nullptr && (*slot)->id != id) slot = &(*slot)->next;
    return *slot;
  }

  std::vector<Item*> buckets_ = std::vector<Item*>(kFewest);
  std::size_t size_ = 0;
};

}  // namespace tensorcall::rpc
