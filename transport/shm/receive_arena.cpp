#include "transport/shm/receive_arena.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include <tensorcall/error.h>

#include "core/memory/idle_budget.h"
#include "transport/shm/arena_layout.h"
#include "transport/shm/shared_file.h"

namespace tensorcall::transport {
namespace {

using core::Backing;

std::size_t arena_file_size(const core::Descriptor& file) {
  const std::size_t size = checked_size_of(file);
  if (size <= core::page_size() || size % core::page_size() != 0)
    throw SerializationError("the peer sent an arena of a wrong size");
  return size;
}

}  // namespace

class ReceiveArena::Loan final : public detail::Storage {
 public:
  Loan(std::shared_ptr<ReceiveArena> arena, core::Pages pages) noexcept
      : pages(pages), arena_(std::move(arena)) {}
  ~Loan() override { arena_->release(*this); }

  const core::Pages pages;
  // The arena's list, under its lock.
  Loan* next = nullptr;
  Loan** link_to_this = nullptr;

 private:
  const std::shared_ptr<ReceiveArena> arena_;
};

ReceiveArena::ReceiveArena(const core::Descriptor& file, std::shared_ptr<Retention> retention)
    : retention_(std::move(retention)),
      view_(core::Mapping::always_shared(file, arena_file_size(file))),
      spare_(core::Mapping::spare(file, view_.size())),
      capacity_(view_.size() - core::page_size()),
      fork_hook_(
          [this] {
            mutex_.lock();
            if (loans_ != nullptr && !is_private()) make_private();
          },
          [this] { mutex_.unlock(); }) {}

ReceiveArena::~ReceiveArena() {
  if (is_closed_ || is_private()) retention_->leftovers.fetch_sub(1, std::memory_order_relaxed);
}

Buffer ReceiveArena::take(std::size_t offset, std::size_t size) {
  if (size == 0 || offset % core::page_size() != 0 || offset > capacity_ || size > capacity_ - offset)
    throw SerializationError("the peer referred to bytes that are not pages of its arena");
  const core::Pages pages(view_.data() + offset, core::round_up(size, core::page_size()));
  // The sender has just written this cache line, and `release` needs it.
  __builtin_prefetch(&ArenaTrailer::in(view_), 1);
  auto loan = detail::make_ref<Loan>(shared_from_this(), pages);
  retention_->bytes.fetch_add(pages.size(), std::memory_order_relaxed);
  const std::lock_guard lock(mutex_);
  loan->next = std::exchange(loans_, loan.get());
  loan->link_to_this = &loans_;
  if (loan->next != nullptr) loan->next->link_to_this = &loan->next;
  return {pages.data(), size, std::move(loan)};
}

void ReceiveArena::close() noexcept {
  const std::lock_guard lock(mutex_);
  if (!is_private()) retention_->leftovers.fetch_add(1, std::memory_order_relaxed);
  is_closed_ = true;
  if (!is_private()) return free_unused();
  core::free_pages({shared_.data(), capacity_}, Backing::shared_file);
  shared_ = {};
}

void ReceiveArena::release(Loan& loan) noexcept {
  const core::Pages pages = loan.pages;
  if (lineage_.forked()) return core::free_pages(pages, Backing::anonymous);
  retention_->bytes.fetch_sub(pages.size(), std::memory_order_relaxed);
  // The sender frees what it does not want to keep, but only when it next looks, and it may be frozen.
  const auto unseen =
      ArenaTrailer::in(view_).returned_bytes.fetch_add(pages.size(), std::memory_order_relaxed);
  if (unseen + pages.size() > core::idle_budget::limit())
    core::free_pages(pages.subspan(core::page_size()), Backing::shared_file);

  std::unique_lock lock(mutex_);
  *loan.link_to_this = loan.next;
  if (loan.next != nullptr) loan.next->link_to_this = loan.link_to_this;
  if (!is_closed_ && !is_private()) return hand_back(pages);
  const Backing backing = is_private() ? Backing::anonymous : Backing::shared_file;
  lock.unlock();
  core::free_pages(pages, backing);
}

// The sender only ever empties the list, so this tries at most twice unless that one is broken.
void ReceiveArena::hand_back(core::Pages pages) noexcept {
  ArenaTrailer& trailer = ArenaTrailer::in(view_);
  const auto offset = static_cast<std::uint64_t>(pages.data() - view_.data());
  std::uint64_t first = trailer.returned.load(std::memory_order_relaxed);
  for (int tries = 0; tries != 2; ++tries) {
    if (first != 0) std::memcpy(pages.data(), &first, sizeof first);
    const std::uint64_t entry = offset | (first != 0 ? ArenaTrailer::kLinked : ArenaTrailer::kLast);
    if (trailer.returned.compare_exchange_strong(first, entry, std::memory_order_release,
                                                 std::memory_order_relaxed))
      return;
  }
}

void ReceiveArena::make_private() noexcept {
  core::Mapping shared = view_.duplicate();
  if (shared.data() == nullptr || !view_.replace_with(spare_)) return;
  is_private_.store(true, std::memory_order_relaxed);
  ArenaTrailer::in(shared).retired.store(1, std::memory_order_relaxed);
  for (const Loan* loan = loans_; loan != nullptr; loan = loan->next)
    move_out_of_file(loan->pages, view_, shared);
  if (is_closed_) return;
  retention_->leftovers.fetch_add(1, std::memory_order_relaxed);
  shared_ = std::move(shared);
}

void ReceiveArena::free_unused() noexcept {
  std::vector<core::Pages> alive = {{view_.data() + capacity_, std::size_t{0}}};
  for (const Loan* loan = loans_; loan != nullptr; loan = loan->next) alive.push_back(loan->pages);
  std::ranges::sort(alive, {}, &core::Pages::data);
  std::byte* start = view_.data();
  for (const core::Pages pages : alive) {
    if (start < pages.data()) core::free_pages({start, pages.data()}, Backing::shared_file);
    start = std::max(start, pages.data() + pages.size());
  }
}

}  // namespace tensorcall::transport
