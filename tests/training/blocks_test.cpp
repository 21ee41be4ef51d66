// Chunks, digests and sparse deltas.

#include <set>

#include <gtest/gtest.h>

#include "training/random.h"
#include "training/sync/chunk.h"
#include "training/sync/compression.h"
#include "training/sync/digest.h"
#include "training/sync/parcel.h"
#include "training/sync/sparse_delta.h"

namespace tensorcall::training {
namespace {

using Block = std::vector<std::byte>;

Block random_block(Random& random, std::size_t size) {
  Block block(size);
  for (std::byte& each : block) each = static_cast<std::byte>(random.next());
  return block;
}

Block with_flips(Random& random, Block block, std::size_t count) {
  for (std::size_t i = 0; i != count; ++i)
    block[random.below(block.size())] ^= std::byte(1 + random.below(255));
  return block;
}

TEST(Chunks, FollowEachOtherInRowMajorOrderAndCoverTheTensor) {
  for (const Shape& shape :
       {Shape{}, Shape{0, 5}, Shape{70'001}, Shape{1000, 333}, Shape{2, 3, 70'000}, Shape{3, 5, 20'000}}) {
    const Form form{"", DType::float32, shape};
    const Chunks chunks(form);
    std::int64_t next = 0;
    for (std::size_t i = 0; i != chunks.size(); ++i) {
      for_each_run(chunks[i], row_major_strides(shape), 4, [&](std::int64_t offset, std::size_t size) {
        EXPECT_EQ(std::exchange(next, offset + size), offset);
        EXPECT_EQ(size, 4 * chunks[i].numel());
        EXPECT_LE(size, Chunks::kMostBytes);
      });
    }
    EXPECT_EQ(next, form.nbytes());
  }
}

TEST(Digest, ChangesWithEachBitWithOrderAndWithLength) {
  Block block(2 * kStripe + 37);
  std::set<Digest> seen;
  for (std::size_t size = 0; size <= block.size(); ++size)
    ASSERT_TRUE(seen.insert(digest_of(std::span(block).first(size))).second);
  for (std::size_t bit = 0; bit != 8 * block.size(); ++bit) {
    block[bit / 8] = std::byte(1U << bit % 8);
    ASSERT_TRUE(seen.insert(digest_of(block)).second);
    block[bit / 8] = {};
  }
}

TEST(Digest, IsWhatAnAcceleratorsSumsGive) {
  Random random(1, 1);
  for (const std::size_t size : {1, 31, 35, 2048, 5001}) {
    Block block = random_block(random, size);
    const Digest expected = digest_of(block);
    block.resize(3 * kStripe);
    std::array<std::int64_t, 6> sums{};
    for (std::size_t at = 0; at != block.size(); at += 4) {
      std::int32_t word = 0;
      std::memcpy(&word, &block[at], 4);
      for (const std::size_t shift : {0, 1}) {
        std::int64_t& sum = sums.at(2 * (at / kStripe) + shift);
        __builtin_add_overflow(sum, std::int64_t{word} * digest_keys()[at % kStripe / 4 + shift], &sum);
      }
    }
    EXPECT_EQ(digest_of_sums(sums.data(), size), expected);
  }
}

TEST(SparseDelta, LeadsThereAndBackOrIsRefusedForTooManyChanges) {
  Random random(2, 2);
  SparseEncoder encoder;
  for (const std::size_t size : {std::size_t{8}, std::size_t{64}, std::size_t{1001}, Chunks::kMostBytes}) {
    const Block before = random_block(random, size);
    for (const std::size_t count :
         {std::size_t{0}, std::size_t{1}, size / 300, size / 50, most_flips(size)}) {
      const Block after = with_flips(random, before, count);
      const Bytes delta = encoder.compare(before, after).value();
      EXPECT_LE(delta.size(), 4 * count + 8);
      Block block = before;
      apply_sparse(delta, block);
      EXPECT_EQ(block, after);
      apply_sparse(delta, block);
      EXPECT_EQ(block, before);
    }
    EXPECT_FALSE(encoder.compare(before, with_flips(random, before, size / 2)));
  }
}

TEST(SparseDelta, SpansAnyGapAndAWholeRowThatHasChanged) {
  SparseEncoder encoder;
  const Block before(Chunks::kMostBytes);
  for (const std::size_t gap : {0, 255, 256, 257, 65'279, 65'280, 65'281, 65'535, 65'536, 130'560, 250'000}) {
    Block after = before;
    after[0] = after[1] = std::byte{1};
    std::fill_n(&after[gap + 1], 8192, std::byte{7});
    Block block = before;
    apply_sparse(encoder.compare(before, after).value(), block);
    EXPECT_EQ(block, after) << gap;
  }
}

TEST(SparseDelta, SeveralAreCutDownToABox) {
  Random random(3, 3);
  SparseEncoder encoder;
  const Shape shape{20, 30, 40};
  const Box box{{3, 0, 7}, {11, 29, 13}};
  const auto cut = [&](const Block& block) {
    Block part(2 * box.numel());
    gather(Tensor::view(block.data(), DType::int16, shape), box, part.data());
    return part;
  };
  Block block = random_block(random, 48'000);
  Block part = cut(block);
  std::vector<Bytes> deltas;
  for (int step = 0; step != 3; ++step) {
    const Block next = with_flips(random, block, 2000);
    deltas.push_back(encoder.compare(block, next).value());
    block = next;
  }
  apply_sparse(encoder.restrict(deltas, shape, box, 2), part);
  EXPECT_EQ(part, cut(block));
}

TEST(SparseDelta, OneForALargerBlockIsRefused) {
  Block block(100);
  EXPECT_THROW(apply_sparse(Bytes(std::string_view("\x64\x01")), block), SerializationError);
}

TEST(Chunk, AnOldOneIsReadThroughItsSuccessorsAndGoesWithAnyNumberOfThem) {
  const auto memory = std::make_shared<ChunkMemory>();
  const auto flip =
      std::make_shared<const Change>(Change{1, {Encoding::sparse, Bytes(std::string_view("\x01\x20"))}});
  auto oldest = std::make_shared<Chunk>(Bytes(std::string_view("abc")).buffer(), 1);
  std::shared_ptr<Chunk> latest = oldest;
  for (std::uint64_t version = 2; version <= 300'000; ++version)
    latest = Chunk::patch(*latest, latest->bytes(), version, flip, *memory);
  EXPECT_EQ(Bytes(oldest->bytes()).chars(), "abc");
  oldest.reset();
  EXPECT_EQ(Bytes(latest->bytes()).chars(), "aBc");
}

TEST(Parcel, SmallBlocksShareBuffersAndLargeOnesAreNotCopied) {
  Random random(4, 4);
  Parcel parcel;
  for (const std::size_t size : {0, 3, 0, 5000, 5000, 100'000, 0, 9000, 9000, 1, 0})
    parcel.push_back({static_cast<Encoding>(size % 3), Bytes(random_block(random, size))});
  PackedParcel packed = pack_parcel(parcel);
  ASSERT_EQ(packed.second.size(), 4);
  EXPECT_EQ(packed.second[1].data(), parcel[5].bytes.data());
  EXPECT_TRUE(
      std::ranges::equal(unpack_parcel(packed), parcel, [](const EncodedBlock& a, const EncodedBlock& b) {
        return a.encoding == b.encoding && a.bytes == b.bytes;
      }));
  packed.second.pop_back();
  EXPECT_THROW(unpack_parcel(packed), SerializationError);
}

TEST(Compression, IsUsedOnlyWhereTheLinkIsSlowEnoughToRepayIt) {
  // A chunk takes a millisecond, and loses 100 kB.
  const auto tried = [](Compression compression) {
    int count = 0;
    for (int chunk = 0; chunk != 640; ++chunk) {
      if (!compression.is_worth_trying()) continue;
      compression.on_tried(100'000, 1e-3);
      ++count;
    }
    return count;
  };
  EXPECT_EQ(tried({false, 12e6}), 640);
  EXPECT_EQ(tried({false, 120e6}), 10);
  EXPECT_EQ(tried({false, 3e9}), 0);
  EXPECT_EQ(tried({false, 0}), 0);
  EXPECT_EQ(tried({true, 3e9}), 640);
}

}  // namespace
}  // namespace tensorcall::training
