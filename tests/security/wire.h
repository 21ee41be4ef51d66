// What someone without the token has: sockets to a test's own agents, and a place between them.
#pragma once

#include <array>
#include <future>
#include <list>
#include <thread>

#include "core/os/system.h"
#include "serde/control_types.h"
#include "tests/agents/support.h"

namespace tensorcall::test {

// A blocking socket on the loopback interface. No call waits longer than kWaitLimit.
class Socket {
 public:
  Socket() = default;
  explicit Socket(core::Descriptor descriptor);

  // Empty if nothing listens there.
  static Socket try_dial(int port);
  static Socket dial(int port);
  static Socket listen(int port = 0);
  Socket accept() const;

  void send(std::string_view bytes) const;
  // Fewer if the connection ends first.
  std::string receive(std::size_t size) const;
  std::string receive_frame() const;
  // Returns what came before the end. Throws if the end does not come.
  std::string receive_to_end() const { return receive(1 << 20); }

  int port() const;
  int get() const { return descriptor_.get(); }
  explicit operator bool() const { return static_cast<bool>(descriptor_); }
  core::Descriptor release() { return std::move(descriptor_); }

 private:
  core::Descriptor descriptor_;
};

// Of bytes that start with a frame of the handshake.
std::size_t size_of_frame(std::string_view bytes);
wire::Greeting greeting_in(std::string_view bytes);
std::string frame_with(const wire::Greeting& greeting);

// Copies between two sockets, on a thread, until one ends.
class Relay {
 public:
  enum From : std::uint8_t { dialer, acceptor };
  // May change what was just read. `offset` counts the bytes that went the same way before.
  using Edit = std::function<void(From from, std::size_t offset, std::string& bytes)>;

  Relay(Socket from_dialer, Socket to_acceptor, Edit edit = {});
  ~Relay();

  std::string sent_by(From from) const;

 private:
  void copy();

  const std::array<Socket, 2> sockets_;
  const Edit edit_;
  mutable std::mutex mutex_;
  std::array<std::string, 2> sent_;
  std::jthread thread_;
};

// While it lives, every TCP connection that an agent of this process opens goes through a Relay. It must
// outlive the agents.
class Wiretap {
 public:
  // By Relay::From.
  using Recording = std::array<std::string, 2>;

  explicit Wiretap(Relay::Edit edit = {});
  ~Wiretap();

  std::vector<Recording> recordings() const;
  bool saw(std::string_view text) const;
  // In place of `connect`.
  int divert(int socket, int port);

 private:
  const Relay::Edit edit_;
  mutable std::mutex mutex_;
  std::list<Relay> relays_;
};

// Takes the log lines of any number of agents.
class Log {
 public:
  Options of(Options options, LogLevel level = LogLevel::debug);
  std::string text() const;
  bool gets(const std::string& words) const;

 private:
  mutable std::mutex mutex_;
  std::string text_;
};

// It has one value, whatever the key.
class Noticeboard final : public Store {
 public:
  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

 private:
  std::mutex mutex_;
  std::optional<std::string> value_;
};

Options with_tls(Options options, bool tls = true);
// Joins, calls every rank and shuts down.
void take_part(const Options& options);
std::future<void> start(const Options& options);

}  // namespace tensorcall::test
