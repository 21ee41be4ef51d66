// The calls in flight on one link, by id. Ids are consecutive, so their low bits are a perfect hash nearly
// all of the time, and chaining through the calls themselves allocates nothing. Not thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "rpc/call.h"

namespace tensorcall::rpc {

class CallTable {
 public:
  bool empty() const noexcept { return size_ == 0; }
  std::size_t size() const noexcept { return size_; }

  // Holds a reference until the call is taken.
  void insert(Call& call) {
    if (size_ == buckets_.size()) {
      const std::vector<Call*> calls = list();
      buckets_.assign(2 * size_, nullptr);
      for (Call* each : calls) chain(*each);
    }
    call.retain();
    chain(call);
    ++size_;
  }

  Call* find(std::uint64_t id) noexcept { return slot_of(id); }

  // Null if there is no such call.
  detail::Ref<Call> take(std::uint64_t id) noexcept {
    Call*& slot = slot_of(id);
    if (slot == nullptr) return {};
    --size_;
    return detail::Ref<Call>::adopt(std::exchange(slot, slot->next));
  }

  std::vector<Call*> list() const {
    std::vector<Call*> calls;
    calls.reserve(size_);
    for (Call* call : buckets_) {
      for (; call != nullptr; call = call->next) calls.push_back(call);
    }
    return calls;
  }

 private:
  Call*& bucket_of(std::uint64_t id) noexcept { return buckets_[id & (buckets_.size() - 1)]; }
  void chain(Call& call) noexcept { call.next = std::exchange(bucket_of(call.id), &call); }

  Call*& slot_of(std::uint64_t id) noexcept {
    Call** slot = &bucket_of(id);
    while (*slot != nullptr && (*slot)->id != id) slot = &(*slot)->next;
    return *slot;
  }

  std::vector<Call*> buckets_ = std::vector<Call*>(16);
  std::size_t size_ = 0;
};

}  // namespace tensorcall::rpc
