// A message's whole way in: bytes off a socket to frames, their preambles, and the codec behind those. An
// input is how many bytes each read returns, and then the stream.
#include <algorithm>

#include "tests/fuzz/streams.h"
#include "transport/stream/frame_reader.h"

namespace tensorcall::fuzz {
namespace {

class Socket final : public transport::ByteStream {
 public:
  Socket(ByteSpan bytes, std::size_t most_per_read) : input_(bytes), most_per_read_(most_per_read) {}

  std::size_t write(std::span<const iovec> /*spans*/) override { return 0; }
  std::size_t read(std::span<const iovec> spans) override {
    if (input_.at_end()) throw PeerLostError("the stream has ended");
    std::size_t total = 0;
    for (const iovec& span : spans) {
      const ByteSpan piece =
          input_.take(std::min({span.iov_len, most_per_read_ - total, input_.remaining()}));
      std::copy(piece.begin(), piece.end(), static_cast<std::byte*>(span.iov_base));
      total += piece.size();
    }
    return total;
  }

 private:
  Cursor input_;
  const std::size_t most_per_read_;
};

std::vector<Frame> frames_in(ByteSpan bytes, std::size_t most_per_read) {
  Socket socket(bytes, most_per_read);
  transport::FrameReader reader(socket);
  std::vector<Frame> frames;
  try {
    for (const Intake intake = exact_intake();;) {
      if (Frame frame; reader.receive(frame, intake) == Connection::Step::frame)
        frames.push_back(std::move(frame));
    }
  } catch (const SerializationError&) {
  } catch (const PeerLostError&) {
  }
  return frames;
}

bool same(const Frame& a, const Frame& b) {
  return serde::chars_of(a.head) == serde::chars_of(b.head) &&
         std::equal(
             a.parts.begin(), a.parts.end(), b.parts.begin(), b.parts.end(),
             [](const Frame::Part& x, const Frame::Part& y) { return Bytes(x.buffer) == Bytes(y.buffer); });
}

void decode(Frame& frame) {
  detail::Values values;
  try {
    serde::decode(serde::read_preamble(frame), frame, kLimits, values);
  } catch (const SerializationError&) {
    return;
  }
  require_sound(values);
}

}  // namespace

std::vector<std::string> seeds() {
  std::vector<std::string> inputs;
  for (const std::vector<Value>& values : sample_messages()) {
    inputs.push_back("\x40" + streamed(encoded(values)));
    inputs.push_back("\xff" + streamed(encoded(values, {.checksums = true})));
  }
  inputs.push_back("\x07" + interleaved());
  return inputs;
}

void test_one(ByteSpan input) {
  if (input.empty()) return;
  std::vector<Frame> frames = frames_in(input.subspan(1), 1 + std::to_integer<std::size_t>(input[0]));
  const std::vector<Frame> at_once = frames_in(input.subspan(1), input.size());
  require(std::equal(frames.begin(), frames.end(), at_once.begin(), at_once.end(), same),
          "the same frames arrive however the bytes are split");
  for (Frame& frame : frames) decode(frame);
}

}  // namespace tensorcall::fuzz
