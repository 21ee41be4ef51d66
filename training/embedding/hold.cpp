#include "training/embedding/hold.h"

#include "training/service.h"

namespace tensorcall::training {
namespace {

constexpr Duration kLease = std::chrono::seconds(60);

}  // namespace

void require_whole(RowState state, const std::string& title) {
  if (state == RowState::half_loaded)
    misuse("a load of {} was cut off, and left only some of its rows: load it again", title);
  if (state == RowState::lost) {
    throw PeerLostError(
        fmt::format("a server of {} was restarted, and has lost its rows: load a checkpoint, or call reset "
                    "to start again",
                    title));
  }
}

Hold::Change::Change(Hold& hold) : hold_(hold) {
  std::unique_lock lock(hold_.mutex_);
  hold_.await_release(lock);
  require_whole(hold_.state_, hold_.title_);
  ++hold_.changes_;
}

Hold::Change::~Change() {
  const std::lock_guard lock(hold_.mutex_);
  if (--hold_.changes_ == 0) hold_.changed_.notify_all();
}

void Hold::await_whole() {
  std::unique_lock lock(mutex_);
  if (state_ != RowState::whole) await_release(lock);
  require_whole(state_, title_);
}

void Hold::note_restart() {
  const std::lock_guard lock(mutex_);
  if (!was_written_) state_ = RowState::lost;
}

RowState Hold::acquire(std::uint64_t token, int rank) {
  std::unique_lock lock(mutex_);
  if (!holder_ || holder_->token != token) await_release(lock);
  holder_ = {token, rank, Clock::now() + kLease};
  while (changes_ != 0) changed_.wait(lock, Clock::time_point::max());
  return state_;
}

void Hold::renew(std::uint64_t token) {
  const std::lock_guard lock(mutex_);
  renew_locked(token);
}

void Hold::set_whole(std::uint64_t token, bool whole) {
  const std::lock_guard lock(mutex_);
  renew_locked(token);
  state_ = whole ? RowState::whole : RowState::half_loaded;
  was_written_ = true;
}

void Hold::release(std::uint64_t token) {
  const std::lock_guard lock(mutex_);
  if (holder_ && holder_->token == token) holder_.reset();
  changed_.notify_all();
}

void Hold::release_all_of(int rank) {
  const std::lock_guard lock(mutex_);
  if (holder_ && holder_->rank == rank) holder_.reset();
  changed_.notify_all();
}

void Hold::await_release(std::unique_lock<std::mutex>& lock) {
  while (holder_ && Clock::now() < holder_->lapses) changed_.wait(lock, holder_->lapses);
  holder_.reset();
}

void Hold::renew_locked(std::uint64_t token) {
  if (!holder_ || holder_->token != token)
    throw TimeoutError("the checkpoint stalled for so long that the table has gone on without it");
  holder_->lapses = Clock::now() + kLease;
}

}  // namespace tensorcall::training
