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
  core::Pages pages = collect_except(core::round_up(size, core::page_size()));
  if (pages.empty()) pages = arena_.take(size, source);
  if (pages.empty() || !must_reserve_ || reserve(pages)) return pages;
  arena_.give_back(pages);
  throw Error("cannot reserve shared memory");
}

void SendArena::lend(core::Pages pages) {
  const std::lock_guard lock(mutex_);
  lent_.emplace(pages.data() - data(), pages.size());
  lent_bytes_ += pages.size();
}

// The list is the receiver's to write, so it ends at the first entry that was not lent. Each end takes the
// trailer's cache line once, by starting with a write.
core::Pages SendArena::collect_except(std::size_t wanted) {
  ArenaTrailer& trailer = ArenaTrailer::in(arena_.mapping());
  std::uint64_t next = trailer.returned.exchange(0, std::memory_order_acquire);
  if (trailer.retired.load(std::memory_order_relaxed) != 0) {
    close();
    return {};
  }
  core::Pages spared;
  while (next != 0) {
    const core::Pages pages = end_loan(next & ~(ArenaTrailer::kLast | ArenaTrailer::kLinked));
    if (pages.empty()) break;
    if ((std::exchange(next, 0) & ArenaTrailer::kLinked) != 0) std::memcpy(&next, pages.data(), sizeof next);
    trailer.returned_bytes.fetch_sub(pages.size(), std::memory_order_relaxed);
    if (spared.empty() && pages.size() == wanted) {
      spared = pages;
    } else {
      arena_.give_back(pages);
    }
  }
  return spared;
}

core::Pages SendArena::end_loan(std::size_t offset) {
  const std::lock_guard lock(mutex_);
  const auto loan = lent_.extract(offset);
  if (loan.empty()) return {};
  lent_bytes_ -= loan.mapped();
  return {data() + offset, loan.mapped()};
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
