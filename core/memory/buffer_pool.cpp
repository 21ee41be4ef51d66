#include "core/memory/buffer_pool.h"

#include "core/memory/small_object_depot.h"

namespace tensorcall::core {
namespace {

class Loan final : public detail::Storage {
 public:
  explicit Loan(ArenaSet<Arena>::Taken taken) noexcept : taken_(std::move(taken)) {}
  ~Loan() override { taken_.arena->give_back(taken_.pages); }

 private:
  const ArenaSet<Arena>::Taken taken_;
};

ArenaSet<Arena>::Make arenas_of(std::size_t page) {
  return [page](std::size_t capacity) {
    return std::make_shared<Arena>(Mapping::anonymous(capacity, page == Mapping::kHugePage), capacity, page,
                                   Backing::anonymous);
  };
}

}  // namespace

BufferPool::BufferPool() : small_pages_(arenas_of(page_size())), huge_pages_(arenas_of(Mapping::kHugePage)) {
  small_object_depot::add_user();
}

Buffer BufferPool::allocate(std::size_t size) {
  if (size < smallest_in_arena()) return Buffer::allocate(size);
  // Huge pages are much quicker to fill for the first time.
  const bool fills_huge_pages = round_up(size, Mapping::kHugePage) - size <= size / 4;
  auto taken = (fills_huge_pages ? huge_pages_ : small_pages_).take(size);
  if (!taken.arena) return Buffer::allocate(size);
  const std::byte* data = taken.pages.data();
  return {data, size, detail::make_ref<Loan>(std::move(taken))};
}

void BufferPool::trim() {
  small_pages_.trim();
  huge_pages_.trim();
  small_object_depot::trim();
}

void BufferPool::close() noexcept {
  small_pages_.close();
  huge_pages_.close();
  if (!is_closed_.exchange(true)) small_object_depot::remove_user();
}

Arena::Usage BufferPool::usage() const {
  Arena::Usage total;
  for (const auto* set : {&small_pages_, &huge_pages_}) {
    for (const auto& arena : set->list()) {
      const auto [used, idle] = arena->usage();
      total = {total.used + used, total.idle + idle};
    }
  }
  return total;
}

}  // namespace tensorcall::core
