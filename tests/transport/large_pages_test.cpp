// Slabs on a kernel with pages of 64 KiB, as many Arm servers have. The library is told that size here,
// whatever the kernel's is.
#include <unistd.h>

#include <array>
#include <vector>

#include <gtest/gtest.h>

#include "transport/shm/slab_pool.h"

namespace {

constexpr std::size_t kLargePage = std::size_t{64} << 10;

}  // namespace

// The linker sends the library's calls of `getpagesize` here.
extern "C" int wrapped_page_size() asm("__wrap_getpagesize");
extern "C" int wrapped_page_size() { return kLargePage; }

namespace tensorcall::transport {
namespace {

// The kernel refuses to write where the program could not, and says so without a signal.
bool is_writable(std::byte* address) {
  std::array<int, 2> ends{};
  core::check(::pipe(ends.data()), "cannot make a pipe");
  const core::Descriptor reader(ends[0]);
  const core::Descriptor writer(ends[1]);
  core::check(::write(writer.get(), address, 1), "cannot fill the pipe");
  return ::read(reader.get(), address, 1) == 1;
}

TEST(LargePages, AllOfASharedSlabIsReadOnly) {
  ASSERT_EQ(core::page_size(), kLargePage);
  const DescriptorQuota quota;
  for (const std::size_t size : {std::size_t{1}, kLargePage, 4 * kLargePage + 1}) {
    const Slab sent(size, quota.take());
    Slab received(core::Descriptor(::dup(sent.file().get())), quota.take(), /*read_only=*/true);
    ASSERT_EQ(received.capacity(), sent.capacity());
    EXPECT_TRUE(is_writable(sent.data() + sent.capacity() - 1));
    EXPECT_FALSE(is_writable(received.data()));
    EXPECT_FALSE(is_writable(received.data() + received.capacity() - 1)) << size;
    received.add_holds(1);
    EXPECT_EQ(sent.holds(), 1);
  }
}

// The receiver of a gift frees its pages, which would wipe out the count of holds.
TEST(LargePages, NoGiftSharesAPageWithTheSlabsTrailer) {
  SlabPool pool{DescriptorQuota()};
  SlabAllocator allocator(pool);
  std::vector<Buffer> gifts;
  for (int count = 0; count < 100; ++count) {
    const Buffer& gift = gifts.emplace_back(allocator.allocate(SlabAllocator::kSmallestGift).value());
    const Slab& slab = *dynamic_cast<SlabHold&>(*gift.storage()).slab();
    const auto end = core::round_up(gift.data() + gift.size() - slab.data(), kLargePage);
    ASSERT_LE(end, slab.capacity()) << count;
  }
}

TEST(LargePages, ThePoolCountsWholePages) {
  SlabPool pool{DescriptorQuota()};
  const auto hold = pool.acquire(SlabAllocator::kSmallestGift);
  EXPECT_EQ(pool.bytes(), kLargePage);
}

}  // namespace
}  // namespace tensorcall::transport
