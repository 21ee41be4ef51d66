// Keeps a server's rows still while one rank saves or loads them. A hold lapses if its rank leaves or falls
// silent, so nothing waits for it for ever. Thread-safe.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include "training/condition.h"

namespace tensorcall::training {

// From the best to the worst.
enum class RowState : std::uint8_t { whole, half_loaded, lost };

// Throws UsageError if they are half loaded, and PeerLostError if they were lost in a restart.
void require_whole(RowState state, const std::string& title);

class Hold {
 public:
  explicit Hold(std::string title) : title_(std::move(title)) {}

  // Leave to change the rows, which a hold waits for.
  class Change {
   public:
    // Waits while they are held. Throws as `require_whole` does.
    explicit Change(Hold& hold);
    Change(const Change&) = delete;
    Change& operator=(const Change&) = delete;
    ~Change();

   private:
    Hold& hold_;
  };

  // The same for reading, which only a load keeps out.
  void await_whole();
  // The rows are not those that were trained, unless they have been loaded since this server began.
  void note_restart();

  // Waits for changes and for other holders.
  RowState acquire(std::uint64_t token, int rank);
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
  void renew_locked(std::uint64_t token);

  const std::string title_;

  std::mutex mutex_;
  Condition changed_;
  std::optional<Holder> holder_;
  int changes_ = 0;
  RowState state_ = RowState::whole;
  bool was_written_ = false;
};

}  // namespace tensorcall::training
