#include "training/sync/encodings.h"

#include <gtest/gtest.h>

#include "training/floats.h"
#include "training/random.h"

namespace tensorcall::training {
namespace {

const Form kMatrix{"matrix", DType::float32, {25, 41}};

Bytes floats_near(float center, float spread) {
  Random random(0, static_cast<std::uint64_t>(spread * 1000));
  const Buffer floats = Buffer::allocate(kMatrix.nbytes());
  for (std::int64_t i = 0; i != kMatrix.numel(); ++i)
    set_element(floats.data(), i, center + spread * (static_cast<float>(random.below(2001)) / 1000 - 1));
  return Bytes(floats);
}

TEST(Encoding, WhatTopKSendsAndWhatItKeepsAddUpToTheDifference) {
  const Bytes base = floats_near(0, 0);
  const Bytes changed = floats_near(0, 1);
  std::vector<float> unsent;
  const Bytes sent =
      decode(kMatrix, base,
             encode_lossy(kMatrix, base, changed, {.lossy = Lossy::top_k, .top_k = 0.1}, unsent).value());
  int count = 0;
  for (std::int64_t i = 0; i != kMatrix.numel(); ++i) {
    ASSERT_EQ(element<float>(sent.data(), i) + unsent.at(i), element<float>(changed.data(), i));
    count += element<float>(sent.data(), i) != 0 ? 1 : 0;
  }
  EXPECT_EQ(count, 103);
}

TEST(Encoding, DamagedBytesAreRefusedOrGiveATensorOfTheRightSize) {
  const Bytes base = floats_near(1, 0);
  const Bytes changed = floats_near(1, 0.01f);
  std::vector<EncodedBlock> samples{encode_delta(kMatrix.dtype, base, changed).value()};
  for (const Lossy lossy : {Lossy::bfloat16, Lossy::int8, Lossy::top_k}) {
    std::vector<float> unsent;
    samples.push_back(encode_lossy(kMatrix, base, changed, {.lossy = lossy}, unsent).value());
  }
  Random random(2, 2);
  int refused = 0;
  for (int attempt = 0; attempt != 4000; ++attempt) {
    const EncodedBlock& sample = samples[attempt % samples.size()];
    std::string bytes(sample.bytes.chars());
    bytes[random.below(bytes.size())] = static_cast<char>(random.next());
    if (random.below(8) == 0) bytes.resize(random.below(bytes.size()));
    const auto encoding = random.below(8) == 0 ? static_cast<Encoding>(random.below(6)) : sample.encoding;
    try {
      ASSERT_EQ(decode(kMatrix, base, {encoding, Bytes(bytes)}).size(), kMatrix.nbytes());
    } catch (const SerializationError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 500);
}

}  // namespace
}  // namespace tensorcall::training
