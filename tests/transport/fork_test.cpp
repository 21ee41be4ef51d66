// What a fork does to the parts that transports are made of: descriptors, mappings and pools.
#include <fcntl.h>
#include <sys/eventfd.h>

#include <cstring>
#include <thread>

#include "core/memory/buffer_pool.h"
#include "tests/core/child.h"
#include "transport/shm/slab_pool.h"

namespace tensorcall::transport {
namespace {

using core::Descriptor;
using test::Child;

constexpr std::size_t kBlock = std::size_t{128} << 10;

TEST(Fork, NoSocketEscapesWhileItIsOpenedOrClosed) {
  // With the child's line to its parent.
  const int expected = test::count_sockets() + 1;
  const std::jthread churn([](const std::stop_token& stop) {
    while (!stop.stop_requested()) Descriptor::socket(AF_UNIX, SOCK_STREAM);
  });
  for (int i = 0; i < 100; ++i) {
    ASSERT_TRUE(Child([&](Child&) { EXPECT_EQ(test::count_sockets(), expected); }).wait());
  }
}

TEST(Fork, NeitherChildNorGrandchildClosesANumberThatWasReused) {
  std::array inherited{Descriptor::socket(AF_UNIX, SOCK_STREAM), Descriptor(::eventfd(0, EFD_CLOEXEC))};
  const std::array numbers{inherited[0].get(), inherited[1].get()};
  Child child([&](Child&) {
    for (const int number : numbers) ::dup2(STDERR_FILENO, number);
    inherited = {};
    Child grandchild([&](Child&) {
      for (const int number : numbers) EXPECT_GE(::fcntl(number, F_GETFD), 0);
    });
    EXPECT_TRUE(grandchild.wait());
  });
  EXPECT_TRUE(child.wait());
}

TEST(Fork, APoolForgetsASlabThatWasHeldAndReusesOneThatWasIdle) {
  SlabPool pool({});
  auto hold = pool.acquire(kBlock);
  const std::weak_ptr<Slab> held = hold->slab();
  const std::weak_ptr<Slab> idle = pool.acquire(kBlock)->slab();
  EXPECT_TRUE(Child([&](Child&) { hold = {}; }).wait());
  hold = {};
  for (int i = 0; i < 20; ++i) {
    EXPECT_EQ(pool.acquire(kBlock)->slab(), idle.lock());
    pool.trim();
  }
  EXPECT_TRUE(held.expired());
}

TEST(Fork, AChildsOwnSlabsBecomePrivateInItsChildren) {
  auto inherited = std::make_unique<Slab>(kBlock, nullptr);
  Child child([&](Child&) {
    const Slab own(kBlock, nullptr);
    inherited.reset();
    EXPECT_TRUE(Child([&](Child&) { own.data()[0] = std::byte{1}; }).wait());
    EXPECT_EQ(own.data()[0], std::byte{0});
  });
  EXPECT_TRUE(child.wait());
}

TEST(Fork, AChildFreesPooledBuffersWhileTheParentHoldsThePoolsLock) {
  core::BufferPool pool;
  Buffer buffer = pool.allocate(kBlock);
  const std::jthread trimmer([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) pool.trim();
  });
  for (int i = 0; i < 30; ++i) ASSERT_TRUE(Child([&](Child&) { buffer = {}; }).wait());
}

TEST(BufferPool, LendsEachBlockToOneThreadAndKeepsNoneThatRaceItsClosing) {
  core::BufferPool pool;
  std::atomic<int> loans{0};
  const auto borrow = [&](int mark) {
    for (int i = 0; i < 2000; ++i) {
      const Buffer buffer = pool.allocate(kBlock);
      std::memset(buffer.data(), mark, 64);
      if (++loans == 6000) pool.close();
      ASSERT_EQ(buffer.data()[63], static_cast<std::byte>(mark));
    }
  };
  {
    std::vector<std::jthread> threads;
    for (const int mark : {1, 2, 3, 4}) threads.emplace_back(borrow, mark);
  }
  EXPECT_EQ(pool.usage().idle, 0);
}

}  // namespace
}  // namespace tensorcall::transport
