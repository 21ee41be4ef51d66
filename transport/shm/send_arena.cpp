#include "transport/shm/send_arena.h"

#include <sys/mman.h>

#include <cstring>

#include "transport/shm/arena_layout.h"
#include "transport/shm/shared_file.h"

namespace tensorcall::transport {
namespace {

// MADV_POPULATE_WRITE, which older headers lack. It fails where touching the pages would raise SIGBUS.
constexpr int kPopulateForWriting = 23;

bool reserve(core::Pages pages) noexcept {
  return ::madvise(pages.data(), pages.size(), kPopulateForWriting) == 0;
}

}  // namespace

SendArena::SendArena(std::size_t capacity)
    : must_reserve_(must_reserve_pages()),
      file_(create_shared_file("tensorcall-arena", capacity + core::page_size(), capacity)),
      arena_(core::Mapping::always_shared(file_, capacity + core::page_size()), capacity, core::page_size(),
             core::Backing::shared_file) {}

// The receiver may have freed pages that count as resident, so those are reserved too.
core::Pages SendArena::take(std::size_t size, core::Arena::Source source) {
  collect();
  const core::Pages pages = arena_.take(size, source);
  if (pages.empty() || !must_reserve_ || reserve(pages)) return pages;
  arena_.give_back(pages);
  throw Error("cannot reserve shared memory");
}

void SendArena::lend(core::Pages pages) {
  const std::lock_guard lock(mutex_);
  lent_.emplace(pages.data() - data(), pages.size());
  lent_bytes_ += pages.size();
}

// The list is the receiver's to write, so it ends at the first entry that was not lent.
void SendArena::collect() {
  ArenaTrailer& trailer = ArenaTrailer::in(arena_.mapping());
  if (trailer.retired.load(std::memory_order_relaxed) != 0) return close();
  if (trailer.returned.load(std::memory_order_relaxed) == 0) return;
  for (std::uint64_t next = trailer.returned.exchange(0, std::memory_order_acquire); next != 0;) {
    std::unique_lock lock(mutex_);
    const auto loan = lent_.find(next - 1);
    if (loan == lent_.end()) return;
    const core::Pages pages(data() + loan->first, loan->second);
    lent_.erase(loan);
    lent_bytes_ -= pages.size();
    lock.unlock();
    std::memcpy(&next, pages.data(), sizeof next);
    trailer.returned_bytes.fetch_sub(pages.size(), std::memory_order_relaxed);
    arena_.give_back(pages);
  }
}

std::size_t SendArena::unsent_bytes() {
  const std::lock_guard lock(mutex_);
  return arena_.usage().used - lent_bytes_;
}

SendArenas::SendArenas()
    : ArenaSet([](std::size_t capacity) { return std::make_shared<SendArena>(capacity); }) {}

Buffer SendArenas::allocate(std::size_t size) {
  try {
    Taken taken = size >= core::smallest_in_arena() ? take(size) : Taken();
    if (taken.pages.empty()) return {};
    const std::byte* data = taken.pages.data();
    return {data, size, detail::make_ref<SendPages>(*this, std::move(taken))};
  } catch (const Error&) {
    return {};  // The ring does the same job.
  }
}

SendPages* SendPages::of(const Buffer& buffer, const SendArenas& owner) noexcept {
  auto* pages = dynamic_cast<SendPages*>(buffer.storage());
  const bool is_it =
      pages != nullptr && pages->owner_ == &owner && pages->taken_.pages.data() == buffer.data();
  return is_it ? pages : nullptr;
}

void SendPages::lend() {
  taken_.arena->lend(taken_.pages);
  is_lent_ = true;
}

}  // namespace tensorcall::transport
