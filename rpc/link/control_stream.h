// The messages of a link that carries membership. Calls need the link's lock.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>

namespace tensorcall::rpc {

class Link;

// All run under the link's lock. A link for calls has none.
struct ControlCallbacks {
  std::function<void(Link&)> on_open;
  std::function<void(Link&, std::string)> on_message;
  std::function<void(Link&, std::string)> on_close;
};

class ControlStream {
 public:
  explicit ControlStream(ControlCallbacks callbacks) noexcept : callbacks_(std::move(callbacks)) {}

  const ControlCallbacks& callbacks() const noexcept { return callbacks_; }
  // It needs no lock.
  bool is_used() const noexcept { return callbacks_.on_message != nullptr; }
  std::uint64_t next_id() noexcept { return ++sent_; }

  // Delivers them in order: a small update could otherwise overtake the large roster that it updates.
  void receive(Link& link, std::uint64_t id, std::string message) {
    early_.emplace(id, std::move(message));
    while (auto next = early_.extract(received_ + 1)) {
      ++received_;
      callbacks_.on_message(link, std::move(next.mapped()));
    }
  }

 private:
  const ControlCallbacks callbacks_;
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
  std::map<std::uint64_t, std::string> early_;
};

}  // namespace tensorcall::rpc
