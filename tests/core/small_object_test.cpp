// The blocks of small objects: which are kept for reuse, and for how long.
#include <cstring>
#include <set>
#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include <tensorcall/buffer.h>

#include "core/memory/buffer_pool.h"
#include "core/memory/small_object_depot.h"

namespace tensorcall::core {
namespace {

namespace depot = small_object_depot;

constexpr std::size_t kMany = 5000;

std::vector<Buffer> many_buffers() {
  std::vector<Buffer> buffers(kMany);
  for (Buffer& buffer : buffers) buffer = Buffer::allocate(100);
  return buffers;
}

class SmallObjects : public testing::Test {
  void SetUp() override {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    GTEST_SKIP() << "no block is reused under a sanitizer";
#endif
  }
};

TEST_F(SmallObjects, AreKeptForTheNextMessageUntilTheSecondTrim) {
  BufferPool pool;
  many_buffers();
  const std::size_t kept = depot::idle_bytes();
  EXPECT_GT(kept, kMany * 100);
  pool.trim();
  EXPECT_EQ(depot::idle_bytes(), kept);
  {
    const std::vector<Buffer> next = many_buffers();
    EXPECT_EQ(depot::idle_bytes(), 0);
  }
  pool.trim();
  pool.trim();
  EXPECT_EQ(depot::idle_bytes(), 0);
}

TEST_F(SmallObjects, AreNotKeptWithoutAPoolToTrimThem) {
  BufferPool pool;
  many_buffers();
  pool.close();
  EXPECT_EQ(depot::idle_bytes(), 0);
  many_buffers();
  EXPECT_EQ(depot::idle_bytes(), 0);
}

// It calls the depot itself, so that the sanitizers see it too.
TEST(SmallObjectDepot, GivesEachBlockToOneThreadAtATime) {
  BufferPool pool;
  const auto churn = [&](int mark) {
    std::vector<void*> blocks(depot::kBatchSize);
    for (int round = 0; round != 500; ++round) {
      if (!depot::take(0, blocks.data())) {
        for (void*& block : blocks) block = ::operator new(depot::block_size(0));
      }
      ASSERT_EQ(std::set(blocks.begin(), blocks.end()).size(), blocks.size());
      for (void* block : blocks) std::memset(block, mark, depot::block_size(0));
      if (round % 16 == 0) pool.trim();
      for (void* block : blocks) ASSERT_EQ(*static_cast<char*>(block), mark);
      depot::put(0, blocks.data());
    }
  };
  std::vector<std::jthread> threads;
  for (int mark = 1; mark != 5; ++mark) threads.emplace_back(churn, mark);
}

}  // namespace
}  // namespace tensorcall::core
