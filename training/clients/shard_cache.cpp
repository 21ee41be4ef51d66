#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <list>
#include <optional>
#include <set>
#include <thread>
#include <unordered_map>

#include <tensorcall/training/clients.h>

#include "training/condition.h"
#include "training/service.h"

namespace tensorcall::training {

class [[gnu::visibility("hidden")]] ShardCache::State {
 public:
  State(std::function<Shard(std::int64_t)> load, std::uint64_t budget)
      : load_(std::move(load)), budget_(budget) {
    loader_ = std::thread([this] { run(); });
  }

  ~State() {
    std::unique_lock lock(mutex_);
    is_stopping_ = true;
    changed_.notify_all();
    lock.unlock();
    loader_.join();
  }

  bool is_inherited() const noexcept { return ::getpid() != process_; }

  void assign(const Clients& clients, const std::vector<std::uint64_t>& bytes) {
    if (!bytes.empty() && bytes.size() != clients.size())
      misuse("there are {} clients, but {} sizes", clients.size(), bytes.size());
    const auto lock = locked();
    assigned_.clear();
    queue_.clear();
    for (std::size_t i = 0; i != clients.size(); ++i) {
      const auto size = bytes.empty() ? std::nullopt : std::optional(bytes[i]);
      if (assigned_.try_emplace(clients[i], Assigned{i, size}).second) queue_.emplace(i, clients[i]);
    }
    changed_.notify_all();
  }

  Value get(std::int64_t client, Duration timeout) {
    const Clock::time_point deadline = deadline_after(timeout);
    auto lock = locked();
    const std::shared_ptr<void> unwant(nullptr, [&, place = wanted_.insert(client)](void*) {
      wanted_.erase(place);
      changed_.notify_all();
    });
    changed_.notify_all();
    for (bool in_time = true;; in_time = changed_.wait(lock, deadline)) {
      const auto own = assigned_.find(client);
      if (own == assigned_.end())
        misuse("client {} is not assigned to this cache: call assign first", client);
      const auto entry = entries_.find(client);
      if (entry != entries_.end() || own->second.failure) own->second.is_due = false;
      if (own->second.failure) std::rethrow_exception(std::exchange(own->second.failure, nullptr));
      if (entry != entries_.end()) {
        by_use_.splice(by_use_.end(), by_use_, entry->second.place);
        in_use_ = client;
        return entry->second.shard.data;
      }
      if (!in_time) throw TimeoutError(fmt::format("the shard of client {} was not loaded in time", client));
    }
  }

  Clients held() {
    const auto lock = locked();
    Clients clients(by_use_.begin(), by_use_.end());
    std::ranges::sort(clients);
    return clients;
  }

  std::uint64_t bytes() {
    const auto lock = locked();
    return bytes_;
  }

 private:
  struct Assigned {
    std::size_t turn;
    std::optional<std::uint64_t> bytes;
    // Until `get` has returned it.
    bool is_due = true;
    std::exception_ptr failure;
  };
  struct Entry {
    Shard shard;
    std::list<std::int64_t>::iterator place;
  };

  std::unique_lock<std::mutex> locked() {
    if (is_inherited()) misuse("a cache belongs to the process that made it, and this is a forked child");
    return std::unique_lock(mutex_);
  }

  bool needs_loading(std::int64_t client) const {
    const auto own = assigned_.find(client);
    return own != assigned_.end() && !own->second.failure && !entries_.contains(client);
  }

  std::optional<std::int64_t> next_client() {
    for (const std::int64_t client : wanted_) {
      if (needs_loading(client)) return client;
    }
    for (; !queue_.empty(); queue_.erase(queue_.begin())) {
      const std::int64_t client = queue_.begin()->second;
      if (needs_loading(client) && assigned_.at(client).is_due) return client;
    }
    return std::nullopt;
  }

  // Frees those that were used longest ago and are not due. For a client that is waited for, it goes on with
  // the one in use and then those that are due last. If that would not be enough, it frees none and returns
  // false.
  bool make_room(std::int64_t client, std::uint64_t needed) {
    Clients victims;
    std::uint64_t left = bytes_;
    const auto fits = [&] { return left + needed <= budget_; };
    const auto take = [&](std::int64_t victim) {
      victims.push_back(victim);
      left -= entries_.at(victim).shard.bytes;
    };
    std::map<std::size_t, std::int64_t, std::greater<>> spared;
    for (auto each = by_use_.begin(); each != by_use_.end() && !fits(); ++each) {
      const auto own = assigned_.find(*each);
      if (wanted_.contains(*each)) continue;
      if (own != assigned_.end() && own->second.is_due) {
        spared[own->second.turn] = *each;
      } else if (*each == in_use_) {
        spared[SIZE_MAX] = *each;
      } else {
        take(*each);
      }
    }
    for (auto each = spared.begin(); each != spared.end() && !fits() && wanted_.contains(client); ++each)
      take(each->second);
    if (!fits()) return false;
    for (const std::int64_t victim : victims) evict(victim);
    return true;
  }

  void evict(std::int64_t client) {
    Entry entry = std::move(entries_.extract(client).mapped());
    by_use_.erase(entry.place);
    bytes_ -= entry.shard.bytes;
    untrimmed_ += entry.shard.bytes;
    evicted_.push_back(std::move(entry.shard.data));
    if (const auto own = assigned_.find(client); own != assigned_.end()) {
      own->second.bytes = entry.shard.bytes;
      queue_.emplace(own->second.turn, client);
    }
  }

  // Shards of uneven sizes leave gaps in the heap, which glibc would keep: a third on top of the budget.
  void free_evicted() {
    evicted_.clear();
    if (untrimmed_ <= std::max<std::uint64_t>(budget_ / 32, 1 << 20)) return;
    untrimmed_ = 0;
#ifdef __GLIBC__
    ::malloc_trim(0);
#endif
  }

  std::exception_ptr too_large(std::int64_t client, std::uint64_t size) const {
    if (size <= budget_) return nullptr;
    return std::make_exception_ptr(UsageError(fmt::format(
        "the shard of client {} has {} bytes, and the whole budget is {}", client, size, budget_)));
  }

  // Returns false if there is no room for it yet. What it frees, it frees without the lock.
  bool try_to_load(std::int64_t client, std::unique_lock<std::mutex> & lock) {
    const std::uint64_t expected = assigned_.at(client).bytes.value_or(largest_);
    std::exception_ptr failure = too_large(client, expected);
    if (!failure && !make_room(client, expected)) return false;
    lock.unlock();
    free_evicted();
    Shard shard;
    try {
      if (!failure) shard = load_(client);
    } catch (...) {
      failure = std::current_exception();
    }
    if (!failure) failure = too_large(client, shard.bytes);
    lock.lock();

    if (const auto own = assigned_.find(client); own != assigned_.end()) {
      own->second.failure = failure;
      if (!failure) own->second.bytes = shard.bytes;
    }
    if (!failure) largest_ = std::max(largest_, shard.bytes);
    if (!failure && make_room(client, shard.bytes)) {
      bytes_ += shard.bytes;
      entries_.emplace(client, Entry{std::move(shard), by_use_.insert(by_use_.end(), client)});
    }
    changed_.notify_all();
    lock.unlock();
    free_evicted();
    shard = {};
    failure = nullptr;
    lock.lock();
    return true;
  }

  void run() {
    std::unique_lock lock(mutex_);
    while (!is_stopping_) {
      const std::optional<std::int64_t> client = next_client();
      if (!client || !try_to_load(*client, lock)) changed_.wait(lock, Clock::time_point::max());
    }
  }

  const std::function<Shard(std::int64_t)> load_;
  const std::uint64_t budget_;
  const pid_t process_ = ::getpid();

  std::mutex mutex_;
  Condition changed_;
  bool is_stopping_ = false;
  std::unordered_map<std::int64_t, Assigned> assigned_;
  // Those that may still have to be loaded, by turn.
  std::map<std::size_t, std::int64_t> queue_;
  // Those that `get` is waiting for.
  std::multiset<std::int64_t> wanted_;
  std::optional<std::int64_t> in_use_;

  std::unordered_map<std::int64_t, Entry> entries_;
  // The one that was used longest ago comes first.
  std::list<std::int64_t> by_use_;
  std::uint64_t bytes_ = 0;
  std::uint64_t largest_ = 0;

  // The loader's alone.
  std::vector<Value> evicted_;
  std::uint64_t untrimmed_ = 0;
  std::thread loader_;
};

ShardCache::ShardCache(std::function<Shard(std::int64_t)> load, std::uint64_t budget_bytes) {
  if (!load) misuse("a cache needs a loader");
  state_ = std::make_unique<State>(std::move(load), budget_bytes);
}

// A forked child has no loader to wait for, and the mutex may be held for good.
ShardCache::~ShardCache() {
  if (state_->is_inherited()) std::ignore = state_.release();
}

void ShardCache::assign(const Clients& clients, const std::vector<std::uint64_t>& bytes) {
  state_->assign(clients, bytes);
}
Value ShardCache::get(std::int64_t client, Duration timeout) { return state_->get(client, timeout); }
Clients ShardCache::held() const { return state_->held(); }
std::uint64_t ShardCache::bytes() const { return state_->bytes(); }

}  // namespace tensorcall::training
