// The frame writer and reader, over a stream that moves a few bytes at a time.
#include <cstring>
#include <limits>
#include <numeric>
#include <random>

#include "tests/transport/conformance.h"
#include "transport/stream/frame_reader.h"
#include "transport/stream/frame_writer.h"
#include "transport/tcp/packed_spans.h"

namespace tensorcall::transport {
namespace {

using conformance::arrived;
using conformance::frame_of;
using conformance::kKiB;
using conformance::kMiB;
using Type = ChunkHeader::Type;

// What is written to it is read from it. Each call moves from none to `most` bytes, or all if that is 0.
class Trickle final : public ByteStream {
 public:
  explicit Trickle(std::size_t most = 0, unsigned seed = 0) : most_(most), random_(seed) {}

  std::size_t write(std::span<const iovec> spans) override {
    ++writes;
    return move(spans, allowance(), [&](char* data, std::size_t size) { bytes.append(data, size); });
  }
  std::size_t read(std::span<const iovec> spans) override {
    return move(spans, std::min(allowance(), bytes.size() - taken_),
                [&](char* data, std::size_t size) { taken_ += bytes.copy(data, size, taken_); });
  }

  bool step() {
    writer.flush(finished);
    Frame frame;
    if (reader.receive(frame, intake) == Connection::Step::frame) received.push_back(std::move(frame));
    return !writer.idle() || reader.has_work() || taken_ != bytes.size();
  }
  void drain() {
    while (step()) {
    }
  }
  void send(Frame frame, bool more = false) { writer.send(frame, more); }

  FrameWriter writer{*this};
  FrameReader reader{*this};
  Intake intake;
  std::string bytes;
  int writes = 0;
  std::vector<Frame> finished;
  std::vector<Frame> received;

 private:
  std::size_t allowance() {
    return most_ == 0 ? std::numeric_limits<std::size_t>::max() : random_() % (most_ + 1);
  }

  static std::size_t move(std::span<const iovec> spans, std::size_t most, const auto& copy) {
    std::size_t total = 0;
    for (auto span = spans.begin(); span != spans.end() && total < most; ++span) {
      const std::size_t size = std::min(span->iov_len, most - total);
      copy(static_cast<char*>(span->iov_base), size);
      total += size;
    }
    return total;
  }

  std::size_t most_;
  std::mt19937 random_;
  std::size_t taken_ = 0;
};

std::string chunk(ChunkHeader header, const std::vector<std::uint64_t>& table = {}) {
  std::string bytes(reinterpret_cast<const char*>(&header), sizeof header);
  for (const std::uint64_t& word : table) bytes.append(reinterpret_cast<const char*>(&word), sizeof word);
  return bytes;
}

TEST(Stream, DeliversFramesHoweverTheBytesAreSplit) {
  for (const std::size_t most : {1, 7, 40, 5000}) {
    Trickle stream(most, most);
    std::mt19937 random(most);
    std::vector<Frame> frames(60);
    for (Frame& frame : frames) {
      std::vector<std::size_t> sizes(random() % 4);
      for (std::size_t& size : sizes) size = random() % (30 * most);
      frame = frame_of(random() % 160, sizes);
      if (sizes.size() > 1) frame.parts[1].continues = random() % 2 == 0;
    }
    if (most > 1) frames[20] = frame_of(8, {65 * kKiB});
    // Its table alone is larger than the reader's staging area.
    if (most > 1) frames[30] = frame_of(8, std::vector<std::size_t>(2100, 1));
    for (const Frame& frame : frames) {
      stream.send(frame, random() % 2 == 0);
      for (auto steps = random() % 20; steps != 0; --steps) stream.step();
    }
    stream.drain();
    EXPECT_TRUE(arrived(frames, stream.received)) << most;
    EXPECT_EQ(stream.writer.bytes_written(), stream.bytes.size());
    EXPECT_EQ(stream.reader.bytes_read(), stream.bytes.size());
  }
}

TEST(Stream, SurvivesDetachAndCancelAtAnyByte) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    const std::size_t scale = seed % 6 == 0 ? kMiB : 66 * kKiB;
    Trickle stream(seed % 5 == 0 ? 20 * scale : scale / 2, seed);
    std::vector<Frame> originals;
    std::vector<Frame> expected;
    std::vector<Buffer> memory;
    for (std::uint64_t ticket = 0; ticket < 3; ++ticket) {
      Frame frame = originals.emplace_back(frame_of(8, {scale + random() % scale}));
      frame.parts[0].buffer = memory.emplace_back(Buffer::copy_of(frame.parts[0].buffer.bytes()));
      frame.ticket = ticket;
      stream.send(frame);
    }
    for (std::size_t i = 0; i < 3; ++i) {
      const std::uint64_t ticket = (seed + i) % 3;
      stream.send(expected.emplace_back(frame_of(20)));
      for (auto steps = random() % 6; steps != 0; --steps) stream.step();
      // None, one or two detaches, and a cancel if there was none or by chance.
      const auto detaches = random() % 3;
      for (unsigned count = 0; count < detaches; ++count) stream.writer.detach(ticket);
      const bool cancel = detaches == 0 || random() % 2 == 0;
      if (!cancel || !stream.writer.cancel(ticket, stream.finished)) expected.push_back(originals[ticket]);
      std::memset(memory[ticket].data(), 0, memory[ticket].size());
    }
    stream.drain();
    ASSERT_TRUE(arrived(expected, stream.received)) << "seed " << seed;
  }
}

TEST(Stream, WritesFramesThatWerePutOffTogether) {
  Trickle stream;
  for (int i = 0; i < 9; ++i) stream.send(frame_of(50), true);
  EXPECT_EQ(stream.writes, 0);
  stream.send(frame_of(50));
  EXPECT_EQ(stream.writes, 1);
  EXPECT_TRUE(stream.writer.idle());
}

TEST(Stream, RefusesMalformedChunks) {
  constexpr std::uint64_t kHuge = std::numeric_limits<std::uint64_t>::max();
  const std::string opening = chunk({.type = Type::open, .length = 10});
  const std::pair<const char*, std::string> cases[] = {
      {"an unknown type", chunk({.type = Type{0}})},
      {"another protocol", "GET / HTTP/1.1\r\n\r\n"},
      {"data with nothing open", chunk({.type = Type::data, .length = 1})},
      {"an abort with nothing open", chunk({.type = Type::abort})},
      {"two frames open", opening + opening},
      {"more data than the frame has", opening + chunk({.type = Type::data, .length = 11})},
      {"data after an abort", opening + chunk({.type = Type::abort}) + chunk({.type = Type::data})},
      {"a reserved field in use", chunk({.reserved = 1})},
      {"an unknown kind of table", chunk({.located = 2})},
      {"a huge head", chunk({.length = kHuge})},
      {"a huge table", chunk({.buffer_count = 0xffffffff})},
      {"a huge buffer", chunk({.buffer_count = 2}, {1, kHuge / 2})},
      {"sizes that overflow", chunk({.buffer_count = 2}, {2, kHuge})},
      {"a buffer outside the stream", chunk({.located = 1, .buffer_count = 1}, {8, 1})},
  };
  for (const auto& [what, bytes] : cases) {
    Trickle stream(5);
    stream.bytes = bytes;
    stream.intake.allocate = [](std::size_t, Device) -> Buffer { throw std::logic_error("allocated"); };
    EXPECT_THROW(stream.drain(), SerializationError) << what;
  }
}

TEST(Stream, DamageGivesFramesOrAnErrorAndNothingWorse) {
  Trickle source;
  for (const std::size_t size : {0, 3, 20}) source.send(frame_of(size, {size, 1}));
  for (std::size_t bit = 0; bit < 8 * source.bytes.size(); ++bit) {
    Trickle stream;
    stream.intake.limits = {.max_message_bytes = kKiB, .max_tensors = 16};
    stream.bytes = source.bytes;
    stream.bytes[bit / 8] ^= static_cast<char>(1 << bit % 8);
    try {
      stream.drain();
    } catch (const SerializationError&) {
    }
    for (const Frame& frame : stream.received) EXPECT_LE(frame.size(), kKiB);
  }
}

TEST(Stream, PackedRangesCarryTheSameBytesWhereverAReadEnds) {
  std::vector<std::string> sent;
  for (std::size_t i = 0; i != 60; ++i)
    sent.emplace_back(i % 20 == 7 ? 600 : 1 + i, static_cast<char>('0' + i));
  const auto spans_of = [](std::vector<std::string>& ranges) {
    std::vector<iovec> spans;
    spans.reserve(ranges.size());
    for (std::string& range : ranges) spans.push_back({range.data(), range.size()});
    return spans;
  };
  const auto joined = [](const std::vector<std::string>& ranges) {
    return std::accumulate(ranges.begin(), ranges.end(), std::string());
  };
  PackedSpans packed;
  Trickle whole;
  const std::span<const iovec> written = packed.for_writing(spans_of(sent));
  EXPECT_EQ(written.size(), 7U);
  whole.write(written);
  ASSERT_EQ(whole.bytes, joined(sent));

  for (std::size_t size = 1; size <= whole.bytes.size(); ++size) {
    std::vector<std::string> received = sent;
    for (std::string& range : received) range.assign(range.size(), '-');
    const std::vector<iovec> spans = spans_of(received);
    Trickle part;
    part.bytes = whole.bytes.substr(0, size);
    packed.scatter(spans, part.read(packed.for_reading(spans)));
    ASSERT_EQ(joined(received), part.bytes + std::string(whole.bytes.size() - size, '-'));
  }
}

}  // namespace
}  // namespace tensorcall::transport
