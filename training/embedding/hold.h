// Keeps a server's rows still while one rank saves or loads them. A hold lapses if its rank leaves or falls
// silent, so nothing waits for it for ever. Thread-safe.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>

#include "training/condition.h"

namespace tensorcall::training {

class Hold {
 public:
  // Leave to change the rows, which a hold waits for.
  class Change {
   public:
    // Waits while they are held. Throws UsageError if they are half loaded.
    explicit Change(Hold& hold);
    Change(const Change&) = delete;
    Change& operator=(const Change&) = delete;
    ~Change();

   private:
    Hold& hold_;
  };

  // The same for reading, which only a load keeps out.
  void await_whole();

  // Waits for changes and for other holders. Returns whether the rows are whole.
  bool acquire(std::uint64_t token, int rank);
  // These throw TimeoutError if the hold has lapsed.
  void renew(std::uint64_t token);
  void set_whole(std::uint64_t token, bool whole);

  void release(std::uint64_t token);
  void release_all_of(int rank);

 private:
  struct Holder {
    std::uint64_t token;
    int rank;
    Clock::time_point lapses;
  };

  void await_release(std::unique_lock<std::mutex>& lock);
  void require_whole() const;
  void renew_locked(std::uint64_t token);

  std::mutex mutex_;
  Condition changed_;
  std::optional<Holder> holder_;
  int changes_ = 0;
  bool is_whole_ = true;
};

}  // namespace tensorcall::training
