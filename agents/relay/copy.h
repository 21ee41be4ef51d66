// One copy of a relayed value, which sends each chunk on to its followers as soon as it has that.
// Thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "agents/relay/chunks.h"
#include "agents/relay/protocol.h"

namespace tensorcall::agents::relay {

class Copy : public std::enable_shared_from_this<Copy> {
 public:
  // A follower may come before the request does, so a copy exists for a while without any chunks.
  explicit Copy(std::uint64_t origin) noexcept : origin_(origin) {}

  // The root's serves whoever comes until it is closed.
  void open_as_root(Chunks chunks);
  // Any other waits a while for the followers that it expects, and then lasts as long as it has some.
  // Returns false if it has stopped waiting for its request.
  bool open(const Chunks& chunks, std::uint32_t followers);
  // Sends the chunks from `first` on to the caller's copy `number`, and then answers.
  void add_follower(detail::Ref<rpc::Answer> answer, std::uint64_t number, std::size_t first);

  // Returns whether this chunk completes the value. Throws SerializationError.
  bool store(std::size_t index, std::span<const std::byte> bytes);
  // Nothing once it is complete or closed.
  std::optional<std::size_t> first_missing();
  // Returns the buffers, unless it is closed, and goes on with copies of the chunks that followers still
  // need. So a slow follower delays nobody above it.
  std::optional<Frame::Parts> release();
  // Sends its followers away, and any that come later.
  void close(const std::string& reason);

  // Returns false once it can be forgotten.
  bool tick(core::Time now);

 private:
  struct Follower {
    detail::Ref<rpc::Answer> answer;
    std::uint64_t number = 0;
    std::size_t first = 0;
    // Counts the copy's arrivals.
    std::size_t next = 0;
    int unacknowledged = 0;
  };
  using Lock = std::unique_lock<std::mutex>;

  void advance(Lock lock);
  bool step(Lock& lock);
  void send(Lock& lock, std::shared_ptr<Follower> follower, std::size_t index);
  void on_acknowledged(const std::shared_ptr<Follower>& follower, rpc::Call& call);
  void dismiss(Lock& lock, const std::shared_ptr<Follower>& follower, const std::string& reason);
  void close(Lock& lock, const std::string& reason);
  bool expects_followers() const noexcept { return is_root_ || expected_ != 0; }

  const std::uint64_t origin_;

  std::mutex mutex_;
  // Null before it is opened, and after it is closed.
  std::unique_ptr<Chunks> chunks_;
  std::vector<std::shared_ptr<Follower>> followers_;
  std::uint32_t expected_ = 0;
  // Of the wait for its request, then for its followers, and then of being remembered as closed.
  core::Time deadline_ = core::after(kSilenceTimeout);
  bool is_root_ = false;
  bool is_released_ = false;
  std::optional<std::string> close_reason_;
};

}  // namespace tensorcall::agents::relay
