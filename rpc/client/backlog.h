// The calls that wait for a connection or for credit, oldest first, and also by function. Not thread-safe.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "rpc/client/call.h"

namespace tensorcall::rpc {

class Backlog {
 public:
  bool empty() const noexcept { return by_function_.empty(); }
  std::uint64_t bytes() const noexcept { return bytes_; }
  // The oldest call of that function, or null.
  Call* first_of(std::uint64_t function) const noexcept {
    const auto found = by_function_.find(function);
    return found != by_function_.end() ? found->second.front().call.get() : nullptr;
  }
  // Among the oldest calls of each function, or null.
  template <class Choose>
  Call* first_such(Choose choose) const {
    for (const auto& [function, queue] : by_function_) {
      if (choose(*queue.front().call)) return queue.front().call.get();
    }
    return nullptr;
  }
  // It must not be empty.
  Call& oldest() const noexcept {
    const auto age = [](const auto& queue) { return queue.second.front().number; };
    return *std::ranges::min_element(by_function_, {}, age)->second.front().call;
  }
  std::vector<Call*> list() const {
    std::vector<Call*> calls;
    for (const auto& [function, queue] : by_function_) {
      for (const Entry& entry : queue) calls.push_back(entry.call.get());
    }
    return calls;
  }
  template <class Visit>
  void for_each_function(Visit visit) const {
    for (const auto& [function, queue] : by_function_) visit(function);
  }

  void push(Call& call) {
    by_function_[call.preamble.function].push_back({++pushed_, detail::Ref<Call>::to(call)});
    bytes_ += call.charge;
  }

  // A task may be cancelling many, from either end.
  detail::Ref<Call> take(Call& call) {
    const auto found = by_function_.find(call.preamble.function);
    std::deque<Entry>& queue = found->second;
    auto taken = detail::Ref<Call>::to(call);
    const auto is_it = [&](const Entry& each) { return each.call.get() == &call; };
    queue.erase(is_it(queue.back()) ? queue.end() - 1 : std::ranges::find_if(queue, is_it));
    if (queue.empty()) by_function_.erase(found);
    bytes_ -= call.charge;
    return taken;
  }

  template <class Choose>
  std::vector<detail::Ref<Call>> take_if(Choose choose) {
    std::vector<detail::Ref<Call>> taken;
    for (auto& [function, queue] : by_function_) {
      std::erase_if(
          queue, [&](const Entry& entry) { return choose(*entry.call) && taken.emplace_back(entry.call); });
    }
    std::erase_if(by_function_, [](const auto& each) { return each.second.empty(); });
    for (const detail::Ref<Call>& call : taken) bytes_ -= call->charge;
    return taken;
  }

 private:
  struct Entry {
    std::uint64_t number;
    detail::Ref<Call> call;
  };

  // None is empty.
  std::map<std::uint64_t, std::deque<Entry>> by_function_;
  std::uint64_t pushed_ = 0;
  std::uint64_t bytes_ = 0;
};

}  // namespace tensorcall::rpc
