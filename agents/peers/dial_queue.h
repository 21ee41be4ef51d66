// Limits how many peers an agent dials at a time. If every rank of a large group dialled all others at once,
// each handshake would last as long as all together, and each pair would end up with two connections.
// Thread-safe.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>
#include <utility>

namespace tensorcall::agents {

class DialQueue {
 public:
  // Returns false if there is no need to dial any more. Otherwise `on_end` must follow.
  using Dial = std::function<bool()>;

  // The next ranks up go first, so that no rank is everyone's next, and the ranks below have dialled in by
  // the time that their turn comes.
  void add(int own_rank, int rank, Dial dial) {
    Lock lock(mutex_);
    waiting_.emplace(static_cast<unsigned>(rank - own_rank), std::move(dial));
    advance(lock);
  }

  void on_end() {
    Lock lock(mutex_);
    room_ = std::max(room_, std::min(room_ + 1, kAtOnce));
    any_ended_ = true;
    advance(lock);
  }

  // About once a second. Peers that do not answer must not hold up the others, however many they are.
  void on_tick() {
    Lock lock(mutex_);
    room_ = allowance_ = std::exchange(any_ended_, false) || waiting_.empty() ? kAtOnce : 2 * allowance_;
    advance(lock);
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  static constexpr int kAtOnce = 8;

  void advance(Lock& lock) {
    while (room_ > 0 && !waiting_.empty()) {
      const Dial dial = std::move(waiting_.extract(waiting_.begin()).mapped());
      --room_;
      lock.unlock();
      const bool has_begun = dial();
      lock.lock();
      room_ += has_begun ? 0 : 1;
    }
  }

  std::mutex mutex_;
  std::multimap<unsigned, Dial> waiting_;
  int room_ = kAtOnce;
  int allowance_ = kAtOnce;
  bool any_ended_ = false;
};

}  // namespace tensorcall::agents
