// The Unix socket beside a pair of rings. It carries descriptors and doorbells, and its end is how each side
// learns of the other's. Calls must not overlap.
#pragma once

#include <cstdint>
#include <optional>

#include "core/os/system.h"

namespace tensorcall::transport {

struct Note {
  enum class Type : std::uint32_t {
    // With the file that holds both rings. The acceptor's first note.
    rings = 1,
    doorbell = 2,
    // With an arena's file, which frames will refer to by `number`.
    arena = 3,
    // The same for a slab with gifts, which the receiver may give on.
    gift_slab = 4,
    // No frame after those now in the ring refers to `number`.
    forget = 5,
    // Like gift_slab, but the receiver may only read it.
    shared_slab = 6,
  };

  Type type = Type::doorbell;
  std::uint32_t number = 0;
};

class SideChannel {
 public:
  // `socket` is a connected, non-blocking SOCK_SEQPACKET.
  explicit SideChannel(core::Descriptor socket) : socket_(std::move(socket)) {}

  // Returns false if the note was not sent.
  bool send(Note note, const core::Descriptor& file = {}) noexcept;
  // Returns nothing if no note is waiting.
  std::optional<Note> receive(core::Descriptor& file);

  // Once `receive` has found that the peer is gone.
  bool closed() const noexcept { return closed_; }
  // Whether the last `receive` found nothing.
  bool is_drained() const noexcept { return is_drained_; }
  int descriptor() const noexcept { return socket_.get(); }

 private:
  core::Descriptor socket_;
  bool closed_ = false;
  bool is_drained_ = false;
};

}  // namespace tensorcall::transport
