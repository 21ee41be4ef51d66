// The trusted part of a connection's life. It sends packets through a worker while one reaches the peer, and
// by TCP otherwise, and sends again what a worker took with it. Calls must not overlap.
#pragma once

#include <chrono>
#include <deque>
#include <exception>
#include <functional>
#include <optional>

#include <tensorcall/options.h>
#include <tensorcall/transport.h>

#include "transport/ucx/inbox.h"
#include "transport/ucx/outbox.h"
#include "transport/ucx/pending_worker.h"

namespace tensorcall::transport::ucx {

using Log = std::function<void(LogLevel, std::string)>;

class Session {
 public:
  Session(Connection& tcp, bool has_dialled, int epoll, const Log& log,
          const DeviceCarrier::Place& place) noexcept
      : tcp_(tcp), has_dialled_(has_dialled), epoll_(epoll), log_(log), inbox_(place) {}
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { close(); }

  // These are Connection's.
  bool send(Frame& frame);
  bool flush(std::vector<Frame>& finished);
  Connection::Step receive(Frame& frame, const Intake& intake);
  bool detach_some(std::uint64_t ticket);
  bool cancel(std::uint64_t ticket, std::vector<Frame>& finished);
  void trim();
  Connection::Traffic traffic() const noexcept;
  std::vector<std::string> lanes() const;
  bool carries_device_memory() const noexcept {
    return state_ == State::open && offers_cuda() && peer_has_cuda_;
  }

  // Returns false if there is work already.
  bool arm(const Connection::Waker& waker);
  // The next `receive` reads the socket too.
  void expect_tcp() noexcept { polls_until_tcp_ = 0; }
  void close() noexcept;

 private:
  using Kind = PacketHeader::Kind;
  using Time = std::chrono::steady_clock::time_point;

  enum class State : std::uint8_t {
    no_worker,  // one is being made, or is to be
    opening,    // the peer's probe has not come
    open,
    given_up,  // TCP carries everything from here on
  };

  // Counts the workers that have failed, one after another, at the same place in one direction's pieces.
  struct Failures {
    int add(std::optional<std::uint64_t> at) noexcept {
      return count = !at ? 0 : std::exchange(position, *at) == *at ? count + 1 : 1;
    }

    std::uint64_t position = 0;
    int count = 0;
  };

  bool offers_cuda() const noexcept { return worker_->has_cuda() && !has_cuda_failed_; }
  bool can_send_piece() const noexcept;
  PacketHeader acknowledging(Kind kind, std::uint64_t position) noexcept;
  void send_record(Kind kind, Buffer payload);
  void send_by_tcp(const PacketHeader& header, Buffer payload);
  void acknowledge_if_due();

  bool poll_worker();
  bool poll_tcp(const Intake& intake);
  void on_arrival(Arrival arrival);
  void on_address(const Packet& packet);
  void on_give_up(const Packet& packet);

  void make_worker();
  void continue_opening();
  void destroy_worker(State next);
  void renew_worker();
  void on_worker_failure(ucs_status_t status);
  void count_failed_opening(const std::string& reason);
  void give_up(const std::string& reason);

  Connection& tcp_;
  const bool has_dialled_;
  const int epoll_;
  const Log& log_;
  // How the TCP connection has ended. Frames that came before are delivered first.
  std::exception_ptr ending_;
  int polls_until_tcp_ = 0;

  Inbox inbox_;
  Outbox outbox_;
  // Those that went through the worker, until the peer has them.
  std::deque<Packet> unacknowledged_;
  std::uint64_t records_sent_ = 0;
  std::uint64_t record_bytes_sent_ = 0;
  // What the peer has last been told of the inbox, and the payload that has come since.
  std::uint64_t records_told_ = 0;
  std::uint64_t piece_bytes_told_ = 0;
  std::uint64_t untold_bytes_ = 0;
  // Pieces have moved since the last `flush`.
  bool has_moved_ = false;

  State state_ = State::no_worker;
  // Workers pair up only within a generation. Either side starts the next by sending an address.
  std::uint64_t generation_ = 0;
  Buffer peer_address_;
  bool is_probed_ = false;
  bool peer_has_cuda_ = false;
  // With GPU memory under way.
  Failures sending_failures_;
  Failures receiving_failures_;
  bool has_cuda_failed_ = false;
  int failed_openings_ = 0;
  Time opening_deadline_;
  // Why we have given up, until the peer's answer shows that it is not simply gone.
  std::string reason_;
  std::optional<PendingWorker> pending_;
  // Last, since it refers to memory of the members above.
  std::unique_ptr<Worker> worker_;
};

}  // namespace tensorcall::transport::ucx
