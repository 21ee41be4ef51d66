// Private memory for received tensors: what it reuses, what it frees, and what a kept buffer costs.
#include "core/memory/buffer_pool.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <random>

#include <gtest/gtest.h>

#include <tensorcall/detail/system_limits.h>

#include "core/memory/idle_budget.h"
#include "tests/core/resident_bytes.h"

namespace tensorcall::core {
namespace {

constexpr std::size_t kBlock = std::size_t{256} << 10;

using test::resident_bytes;

long count_mappings() {
  std::ifstream maps("/proc/self/maps");
  return std::count(std::istreambuf_iterator(maps), {}, '\n');
}

Buffer filled(BufferPool& pool, std::size_t size, int mark = 1) {
  Buffer buffer = pool.allocate(size);
  std::memset(buffer.data(), mark, size);
  return buffer;
}

TEST(FreeList, MergesNeighboursAndTakesTheBestFit) {
  FreeList list;
  for (const std::size_t start : {0, 20, 10, 50}) list.add(start, 10);
  EXPECT_EQ(list.take(31), std::nullopt);
  EXPECT_EQ(list.take(4), 50);
  EXPECT_EQ(list.take(30), 0);
  EXPECT_EQ(list.take_all(), (FreeList::ByStart{{54, 6}}));
}

TEST(BufferPool, GivesAlignedMemoryThatOutlivesIt) {
  for (const std::size_t size : {std::size_t{0}, std::size_t{100}, kBlock + 1, Mapping::kHugePage}) {
    const Buffer buffer = BufferPool().allocate(size);
    EXPECT_EQ(buffer.size(), size);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer.data()) % Buffer::kAlignment, 0);
    std::memset(buffer.data(), 1, size);
  }
}

TEST(BufferPool, ReusesPagesOnlyOnceTheirLastSliceIsGone) {
  BufferPool pool;
  Buffer slice = pool.allocate(kBlock).slice(0, 1);
  const std::byte* block = slice.data();
  EXPECT_NE(pool.allocate(kBlock).data(), block);
  slice = {};
  EXPECT_EQ(pool.usage().idle, 2 * kBlock);
  EXPECT_EQ(pool.allocate(2 * kBlock - 1).data(), block);
}

TEST(BufferPool, FreesWhatLayIdleBetweenTwoTrims) {
  BufferPool pool;
  const std::byte* block = filled(pool, 3 * kBlock).data();
  pool.trim();
  EXPECT_EQ(pool.usage().idle, 3 * kBlock);
  pool.allocate(kBlock);
  pool.trim();
  EXPECT_EQ(pool.usage().idle, kBlock);
  EXPECT_EQ(resident_bytes(block, 3 * kBlock), kBlock);
}

TEST(BufferPool, KeepsNothingOnceClosed) {
  BufferPool pool;
  const Buffer kept = pool.allocate(kBlock);
  Buffer late = filled(pool, kBlock);
  const std::byte* first = late.data();
  filled(pool, kBlock);
  pool.close();
  EXPECT_EQ(resident_bytes(first, 2 * kBlock), kBlock);
  late = {};
  EXPECT_EQ(resident_bytes(first, 2 * kBlock), 0);
}

TEST(BufferPool, KeepsNoMoreThanTheIdleBudget) {
  ASSERT_LE(idle_budget::limit(), detail::memory_limit() / 16);
  const std::size_t taken = idle_budget::limit() - kBlock;
  ASSERT_TRUE(idle_budget::charge(taken));
  BufferPool pool;
  Buffer first = filled(pool, kBlock);
  Buffer second = filled(pool, kBlock);
  const std::byte* beyond = second.data();
  first = {};
  second = {};
  EXPECT_EQ(pool.usage().idle, kBlock);
  EXPECT_EQ(resident_bytes(beyond, kBlock), 0);
  idle_budget::refund(taken);
}

TEST(BufferPool, BuffersOfAnySizesAndLifetimesKeepTheirBytesAndWasteAtMostAQuarter) {
  std::mt19937 random(1);
  BufferPool pool;
  std::vector<std::pair<Buffer, int>> kept;
  for (int i = 0; i < 1500; ++i) {
    const std::size_t size = smallest_in_arena() + random() % (std::size_t{1} << (10 + random() % 13));
    kept.emplace_back(filled(pool, size, i % 251), i % 251);
    if (random() % 3 != 0) kept.erase(kept.begin() + static_cast<long>(random() % kept.size()));
    if (i % 100 == 0) pool.trim();
  }
  std::size_t bytes = 0;
  for (const auto& [buffer, mark] : kept) {
    ASSERT_EQ(std::ranges::count(buffer.bytes(), static_cast<std::byte>(mark)), std::ssize(buffer.bytes()));
    bytes += buffer.size();
  }
  pool.trim();
  pool.trim();
  EXPECT_LE(pool.usage().used, bytes + bytes / 4);
  EXPECT_EQ(pool.usage().idle, 0);
}

// Their pages are never touched, so this takes only addresses.
TEST(BufferPool, ManyBuffersTakeFewMappings) {
  std::vector<Buffer> kept(100'000);
  BufferPool pool;
  const long before = count_mappings();
  for (Buffer& buffer : kept) buffer = pool.allocate(smallest_in_arena() + 1);
  for (std::size_t i = 0; i < kept.size(); i += 2) kept[i] = {};
  EXPECT_LT(count_mappings() - before, 100);
}

}  // namespace
}  // namespace tensorcall::core
