// Sends device buffers piece by piece: as slices of a window that the receiver maps, or else as chunks of
// bytes on the connection, which come from pinned memory unless the connection can read the GPU's. A few
// pieces are under way at once, so the GPU copies the next while the last is leaving. Messages take turns, so
// a small one passes a large one. Calls must not overlap.
#pragma once

#include <deque>
#include <functional>
#include <list>
#include <string>

#include "transport/cuda/ipc/exporter.h"
#include "transport/cuda/memory/pinned.h"

namespace tensorcall::transport::cuda {

class Streamer {
 public:
  Streamer(Wire& wire, Exporter& exporter, std::shared_ptr<TaskInbox> inbox,
           const PeerConfig& config) noexcept
      : wire_(wire), exporter_(exporter), config_(config), pinned_(std::move(inbox), config) {}

  // The items must be written already, and the window, if there is one, must be prepared.
  void add(std::uint64_t message, std::deque<Item> items, const Item* window);
  // Lets the message's pieces leave. Calls `on_sent`, now or later, once they all have.
  void start(std::uint64_t message, std::function<void()> on_sent);

  // After these no borrowed item of the message is read. They wait for the library's own stream, which waits
  // for no other. `detach` copies what is left, and `cancel` sends an error in its place.
  void detach(std::uint64_t message);
  void cancel(std::uint64_t message);
  // The same for all messages, before the connection ends.
  void halt() noexcept;

  // Returns whether a piece left.
  bool advance();
  // Returns true if `advance` has work. Otherwise the wire's own wake-ups or `waker` say when it has.
  bool arm(const Connection::Waker& waker);

 private:
  struct Transfer {
    std::uint64_t message;
    // What is in no piece yet, and where that starts and ends in the message's bytes.
    std::deque<Item> items;
    std::uint64_t offset = 0;
    std::uint64_t end = 0;
    // The parts of its window. One is free while nothing else holds its owner.
    std::vector<Item> slices;
    // If there is one, it goes in place of the rest.
    std::string error;
    // Set once it has started.
    std::function<void()> on_sent;
  };
  using Transfers = std::list<Transfer>;

  struct Piece {
    Chunk chunk;
    // It has one of these.
    Item slice;
    // If they are on the GPU, nothing is copied.
    Buffer bytes;
    Fence copied;
    bool is_watched = false;
    bool reads_borrowed = false;
    // If there is one, it goes in place of the bytes.
    std::string error;
    // Set on a message's last.
    std::function<void()> on_sent;
  };

  // A note that the wire holds, and that lies in a borrowed item.
  struct Lent {
    std::uint64_t message = 0;
    std::uint64_t ticket = 0;
    // The message's, if its last piece has been written before this one.
    std::function<void()> on_sent;
  };

  Transfer* find(std::uint64_t message) noexcept;
  Transfers::iterator next_to_cut() noexcept;
  void cut(Transfers::iterator transfer);
  bool take_in_place(Transfer& transfer, Piece& piece) const;
  bool find_room(Transfer& transfer, Piece& piece);
  static void copy(Transfer& transfer, Piece& piece);
  bool send_first();
  void on_written(std::list<Lent>::iterator lent, std::uint64_t message, std::function<void()> on_sent);
  Frame note_for(Piece& piece);
  static void settle(Piece& piece) noexcept;

  Wire& wire_;
  Exporter& exporter_;
  const PeerConfig& config_;
  PinnedSupply pinned_;
  Transfers transfers_;
  std::deque<Piece> copying_;
  std::list<Lent> lent_;
  std::size_t writing_ = 0;
};

}  // namespace tensorcall::transport::cuda
