// One further connection to a peer, which carries stripes both ways. Thread-safe.
#pragma once

#include <poll.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "transport/lanes/exchange.h"

namespace tensorcall::transport::lanes {

class Lane {
 public:
  enum class State : std::uint8_t { greeting, open, parting, ended };

  // The connection must have a descriptor, and keep the order of frames that are sent one at a time. `permit`
  // is held until the lane ends. With nothing acknowledged for `timeout`, the lane fails.
  Lane(std::unique_ptr<Connection> connection, std::shared_ptr<Exchange> exchange,
       std::shared_ptr<void> permit, Duration timeout);

  State state() const noexcept { return state_; }
  const std::string& name() const noexcept { return name_; }
  // It closes once both ends have finished their stripes.
  void part() noexcept { wants_to_part_ = true; }
  // After these two, it reads no more of that frame's memory, or of any.
  void detach(std::uint64_t id);
  void close() noexcept;

  // For its thread. Works for a moment, and says in `wanted` what to wait for. Returns whether it has more to
  // do.
  bool step(pollfd& wanted) noexcept;
  // Has the kernel try again to send what the socket holds. Returns whether it holds anything unsent.
  bool retry_unsent() noexcept;

 private:
  std::unique_lock<std::mutex> lock_ahead_of_thread() noexcept;
  bool read();
  void on_message(const Message& message);
  bool write();
  bool has_peer_finished();
  void say(Message::Type type);
  void end() noexcept;

  const std::shared_ptr<Exchange> exchange_;
  const std::string name_;
  std::atomic<State> state_{State::greeting};
  std::atomic<bool> wants_to_part_{false};
  // That of the frame whose stripe it is taking or writing: kAny, or 0 for none.
  std::atomic<std::uint64_t> reads_from_{0};
  std::atomic<int> threads_ahead_{0};

  std::mutex mutex_;
  std::unique_ptr<Connection> connection_;
  std::shared_ptr<void> permit_;
  const int socket_ = connection_->arm({}).descriptor;
  // How much had been written when the socket last had nothing unsent.
  std::uint64_t known_sent_ = 0;
  std::optional<Message> writing_;
  // The stripe that comes next, where it goes once that is known, and how much of it has been given a place.
  std::optional<Message> reading_;
  std::shared_ptr<const BufferChain> destination_;
  std::uint64_t placed_ = 0;
  bool has_heard_bye_ = false;
  bool has_finished_ = false;
  bool has_carried_ = false;
};

}  // namespace tensorcall::transport::lanes
