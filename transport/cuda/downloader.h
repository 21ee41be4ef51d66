// Sends device buffers as bytes. A few chunks are under way at once, so the GPU copies the next while the
// connection writes the last. Messages take turns, so a small one passes a large one. Calls must not overlap.
#pragma once

#include <deque>
#include <functional>
#include <string>

#include "transport/cuda/notes.h"
#include "transport/cuda/pinned.h"
#include "transport/cuda/staged.h"
#include "transport/cuda/wire.h"

namespace tensorcall::transport::cuda {

class Downloader {
 public:
  Downloader(Wire& wire, std::shared_ptr<Mailbox> mailbox, const Pairing& pairing) noexcept
      : wire_(wire), pinned_(std::move(mailbox), pairing), checksums_(pairing.checksums) {}

  // The items must be written already. Calls `on_sent`, now or later, once their bytes have all left.
  void add(std::uint64_t message, std::deque<Staged::Item> items, std::function<void()> on_sent);

  // Returns whether a chunk left.
  bool advance();
  // Returns true if `advance` has work. Otherwise the wire's own wake-ups or `waker` say when it has.
  bool arm(const Connection::Waker& waker);

 private:
  struct Transfer {
    std::uint64_t message;
    // What is in no chunk yet, and where that starts and ends in the message's bytes.
    std::deque<Staged::Item> items;
    std::uint64_t offset;
    std::uint64_t end;
    std::function<void()> on_sent;
  };

  struct Copying {
    Chunk chunk;
    Buffer bytes;
    Fence copied;
    // If there is one, it goes in place of the bytes.
    std::string error;
    // Set on a message's last.
    std::function<void()> on_sent;
  };

  bool can_start() const noexcept;
  void start();
  static void copy(Transfer& transfer, Copying& copying);
  bool send_first();

  Wire& wire_;
  PinnedSupply pinned_;
  const bool checksums_;
  std::deque<Transfer> transfers_;
  std::deque<Copying> copying_;
  std::size_t writing_ = 0;
};

}  // namespace tensorcall::transport::cuda
