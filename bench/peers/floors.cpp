// What the machine does with no library at all.
#include <netinet/tcp.h>

#include <array>
#include <atomic>
#include <cstring>
#include <stdexcept>

#include "bench/harness/harness.h"
#include "bench/harness/loopback.h"
#include "bench/harness/shared.h"
#include "bench/harness/silence.h"

namespace tensorcall::bench {
namespace {

using cli::check;
using cli::Descriptor;

// One cache line that two processes take turns to write.
struct alignas(64) Line {
  enum class Turn { client, server };

  std::atomic<Turn> turn;
  std::array<std::byte, 8> bytes;

  // Release and acquire: whoever has the turn owns the bytes.
  void pass_to(Turn next) { turn.store(next, std::memory_order_release); }
  void await(Turn mine) const {
    while (turn.load(std::memory_order_acquire) != mine) {
    }
  }
};

void serve_line(std::size_t /*bytes*/) {
  const Shared<Line> line;
  announce(line.path());
  for (decltype(Line::bytes) reply{};;) {
    line->await(Line::Turn::server);
    answer_echo(line->bytes, reply);
    line->bytes = reply;
    line->pass_to(Line::Turn::client);
  }
}

Counters measure_line(const Trial& trial) {
  const Shared<Line> line(trial.address);
  EchoRun run(trial.duration, trial.pause);
  for (decltype(Line::bytes) request{}; run.start(request);) {
    line->bytes = request;
    line->pass_to(Line::Turn::server);
    line->await(Line::Turn::client);
    run.stop(line->bytes);
  }
  return counters_of(run.latency());
}

// One copy there and one back, in one process. It uses two buffers and not an echo's four, since each side of
// an echo keeps two in its own core's cache.
Counters measure_memcpy(const Trial& trial) {
  std::vector<std::byte> here(trial.bytes);
  std::vector<std::byte> there(trial.bytes);
  EchoRun run(trial.duration, trial.pause);
  while (run.start(here)) {
    std::memcpy(there.data(), here.data(), trial.bytes);
    answer_echo(there, there);
    std::memcpy(here.data(), there.data(), trial.bytes);
    run.stop(here);
  }
  return counters_of(run.latency());
}

// A connection whose ends both know the size, so it needs no framing.
class Stream {
 public:
  // With MSG_DONTWAIT as `flags` it spins, and with none it sleeps in the kernel.
  Stream(const Descriptor& socket, int flags) : socket_(socket), flags_(flags) {
    const int on = 1;
    check(::setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "setsockopt");
  }

  void send(ConstByteSpan bytes) const {
    while (!bytes.empty()) {
      bytes = bytes.subspan(moved(::send(socket_.get(), bytes.data(), bytes.size(), flags_ | MSG_NOSIGNAL)));
    }
  }

  // Returns false if the other end closed the connection.
  bool receive(ByteSpan bytes) const {
    while (!bytes.empty()) {
      const ssize_t result = ::recv(socket_.get(), bytes.data(), bytes.size(), flags_);
      if (result == 0) return false;
      bytes = bytes.subspan(moved(result));
    }
    return true;
  }

 private:
  static std::size_t moved(ssize_t result) {
    if (result < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
    return static_cast<std::size_t>(check(result, "socket"));
  }

  const Descriptor& socket_;
  int flags_;
};

Scenario socket_echo(const char* name, int flags) {
  const auto serve = [flags](std::size_t bytes) {
    const Descriptor listener = tcp_socket();
    const int port = bind_to_loopback(listener);
    check(::listen(listener.get(), 1), "listen");
    announce(std::to_string(port));
    const Descriptor socket(check(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept4"));
    const Stream stream(socket, flags);
    std::vector<std::byte> request(bytes);
    std::vector<std::byte> reply(bytes);
    while (stream.receive(request)) {
      answer_echo(request, reply);
      stream.send(reply);
    }
  };
  const auto measure = [flags](const Trial& trial) {
    const Descriptor socket = tcp_socket();
    const sockaddr_in server = loopback(std::stoi(trial.address));
    check(::connect(socket.get(), reinterpret_cast<const sockaddr*>(&server), sizeof server), "connect");
    const Stream stream(socket, flags);
    std::vector<std::byte> request(trial.bytes);
    std::vector<std::byte> reply(trial.bytes);
    EchoRun run(trial.duration, trial.pause);
    while (run.start(request)) {
      stream.send(request);
      if (!stream.receive(reply)) throw std::runtime_error("the server closed the connection");
      run.stop(reply);
    }
    return counters_of(run.latency());
  };
  return {name, serve, measure};
}

}  // namespace
}  // namespace tensorcall::bench

int main(int argc, char** argv) {
  using namespace tensorcall::bench;
  return run_program(argc, argv,
                     {{"echo/shm/floor_cache_line", serve_line, measure_line, {sizeof(Line::bytes)}},
                      {"echo/shm/floor_memcpy", nullptr, measure_memcpy},
                      socket_echo("echo/tcp/floor_spinning", MSG_DONTWAIT),
                      socket_echo("echo/tcp/floor_blocking", 0),
                      after(kSilence, socket_echo("echo/tcp/floor_blocking", 0))});
}
