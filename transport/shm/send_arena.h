// The shared memory into which one connection copies large buffers. Thread-safe.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>

#include <tensorcall/buffer.h>

#include "core/memory/arena_set.h"

namespace tensorcall::transport {

class SendArena {
 public:
  // Throws Error.
  explicit SendArena(std::size_t capacity);

  // These are core::Arena's.
  core::Pages take(std::size_t size, core::Arena::Source source);
  void give_back(core::Pages pages) noexcept { arena_.give_back(pages); }
  void trim() { arena_.trim(); }
  void close() { arena_.close(); }
  std::byte* data() const noexcept { return arena_.data(); }
  std::size_t capacity() const noexcept { return arena_.capacity(); }
  core::Arena::Usage usage() { return arena_.usage(); }
  bool is_spent() { return arena_.is_spent(); }

  // The pages are the receiver's until it hands them back.
  void lend(core::Pages pages);
  // Takes in what it has handed back.
  void collect() { collect_except(0); }
  // Those that are taken, and not lent.
  std::size_t unsent_bytes();

  // For the connection, which passes it once and then closes it.
  core::Descriptor& file() noexcept { return file_; }

 private:
  // Returns pages of that size, still taken, if such are among them. Steady traffic then needs no free list.
  core::Pages collect_except(std::size_t wanted);
  // Empty if there is none.
  core::Pages end_loan(std::size_t offset);

  const bool must_reserve_;
  core::Descriptor file_;
  core::Arena arena_;

  std::mutex mutex_;
  core::FreeList::ByStart lent_;
  std::size_t lent_bytes_ = 0;
};

class SendArenas : public core::ArenaSet<SendArena> {
 public:
  SendArenas();

  // Empty if the size is too small to pay, or no shared memory can be had. Its storage is a SendPages.
  Buffer allocate(std::size_t size);
};

// Gives its pages back to their arena, unless it has lent them.
class SendPages final : public detail::Storage {
 public:
  SendPages(const SendArenas& owner, SendArenas::Taken taken) noexcept
      : owner_(&owner), taken_(std::move(taken)) {}
  ~SendPages() override {
    if (!is_lent_) taken_.arena->give_back(taken_.pages);
  }

  // Null unless the buffer starts some pages of those arenas.
  static SendPages* of(const Buffer& buffer, const SendArenas& owner) noexcept;

  const std::shared_ptr<SendArena>& arena() const noexcept { return taken_.arena; }
  // Once, by the connection.
  void lend();

 private:
  const SendArenas* const owner_;
  const SendArenas::Taken taken_;
  bool is_lent_ = false;
};

}  // namespace tensorcall::transport
