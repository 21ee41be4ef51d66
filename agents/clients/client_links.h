// A member's links to clients. A client holds its references for as long as it has one. Thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "rpc/link/link.h"

namespace tensorcall::agents {

class ClientLinks {
 public:
  void add(std::shared_ptr<rpc::Link> link) {
    const std::lock_guard lock(mutex_);
    const std::uint64_t incarnation = link->peer_incarnation();
    links_.emplace(incarnation, Entry{std::move(link)});
  }

  // It takes no link's lock.
  rpc::Presence presence_of(std::uint64_t incarnation) {
    const std::lock_guard lock(mutex_);
    const auto [first, end] = links_.equal_range(incarnation);
    if (first == end) return rpc::Presence::unknown;
    const auto is_open = [](const auto& each) { return !each.second.link->closed(); };
    return std::any_of(first, end, is_open) ? rpc::Presence::present : rpc::Presence::absent;
  }

  void add_to(rpc::StatsByFunction& calls) {
    const std::lock_guard counting(counting_mutex_);
    calls.add(of_forgotten_);
    PeerStats unused;
    for (const auto& link : select([](Entry& /*each*/) { return true; })) link->add_stats(unused, calls);
  }

  // About once a second. A link that has closed is kept until its client's holds have been seen to end.
  void trim() {
    const std::lock_guard counting(counting_mutex_);
    const auto is_over = [](Entry& each) {
      return each.link->closed() && ++each.ticks_closed > rpc::kTicksOfGrace && each.link.use_count() == 1;
    };
    PeerStats unused;
    for (const auto& link : select(is_over)) {
      link->add_stats(unused, of_forgotten_);
      const std::lock_guard lock(mutex_);
      const auto [first, end] = links_.equal_range(link->peer_incarnation());
      links_.erase(std::find_if(first, end, [&](const auto& each) { return each.second.link == link; }));
    }
  }

 private:
  struct Entry {
    std::shared_ptr<rpc::Link> link;
    int ticks_closed = 0;
  };

  template <class Choose>
  std::vector<std::shared_ptr<rpc::Link>> select(Choose choose) {
    const std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<rpc::Link>> chosen;
    for (auto& [incarnation, entry] : links_) {
      if (choose(entry)) chosen.push_back(entry.link);
    }
    return chosen;
  }

  // The references' lock is held when this is taken, so no link is called under it.
  std::mutex mutex_;
  std::unordered_multimap<std::uint64_t, Entry> links_;

  std::mutex counting_mutex_;
  rpc::StatsByFunction of_forgotten_;
};

}  // namespace tensorcall::agents
