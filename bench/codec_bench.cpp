// What each mode costs, with no transport and no second process.
//
//   encode/MESSAGE/MODE[/crc]    values to a frame
//   decode/MESSAGE/MODE[/crc]    a received frame to values, and handing the frame its buffers again
//   message/MESSAGE/WAY[/crc]    both, and between them the one copy that any transport makes
//
// `message` shows what the preamble's id and the payload-only path save. Its ways are:
//
//   zip_with_id    everything in a tensor zip: the payload as a byte tensor, the id as one more tensor
//   zip            the same, but with the id in the preamble
//   chosen         the id in the preamble, and the mode that the library chooses
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <benchmark/benchmark.h>
#include <fmt/core.h>

#include <tensorcall/convert.h>

#include "examples/mobilenet.h"
#include "serde/codec.h"

namespace tensorcall::serde {
namespace {

constexpr std::int64_t kMessageId = 42;
constexpr Limits kLimits;

Tensor filled(const Shape& shape, DType dtype = DType::float32) {
  Tensor tensor = Tensor::empty(shape, dtype);
  std::memset(tensor.data(), 1, tensor.nbytes());
  return tensor;
}

Value payload(std::int64_t size) { return Bytes(filled({size}, DType::uint8).buffer()); }

// Stands in for a transport: copies each frame into buffers that it reuses.
class Wire {
 public:
  void deliver(const Frame& sent, Frame& received) {
    if (buffers_.empty()) allocate_for(sent);
    received.head = sent.head;
    std::byte* next = nullptr;
    for (const Frame::Part& part : sent.parts) {
      if (!part.continues) next = received.parts.emplace_back(buffers_[received.parts.size()]).buffer.data();
      next = std::copy_n(part.buffer.data(), part.buffer.size(), next);
    }
  }

 private:
  void allocate_for(const Frame& frame) {
    std::vector<std::size_t> sizes;
    for (const Frame::Part& part : frame.parts) {
      if (!part.continues) sizes.push_back(0);
      sizes.back() += part.buffer.size();
    }
    for (const std::size_t size : sizes) buffers_.push_back({Buffer::allocate(size)});
  }

  std::vector<Frame::Part> buffers_;
};

void encode_frame(std::span<const Value> values, const EncodeOptions& options, Frame& frame) {
  Preamble preamble{.id = kMessageId};
  encode(values, options, preamble, frame);
  write_preamble(preamble, frame);
}

void time_encode(benchmark::State& state, const std::vector<Value>& values, const EncodeOptions& options) {
  for ([[maybe_unused]] auto iteration : state) {
    Frame frame;
    encode_frame(values, options, frame);
    benchmark::DoNotOptimize(frame.head.data());
  }
  Frame frame;
  encode_frame(values, options, frame);
  state.counters["wire_bytes"] = static_cast<double>(frame.size());
}

void time_decode(benchmark::State& state, const std::vector<Value>& sent_values,
                 const EncodeOptions& options) {
  Frame sent;
  Frame received;
  encode_frame(sent_values, options, sent);
  Wire().deliver(sent, received);
  const auto parts = received.parts;
  for ([[maybe_unused]] auto iteration : state) {
    detail::Values values;
    decode(read_preamble(received), received, kLimits, values);
    benchmark::DoNotOptimize(values.data());
    received.parts = parts;
  }
}

enum class Way { zip_with_id, zip, chosen };

// A payload becomes a byte tensor over the same memory, so the baseline copies no more than the others.
Value pack_for_zip(const std::vector<Value>& values, bool with_id) {
  std::vector<Value> tensors;
  tensors.reserve(values.size() + 1);
  for (const Value& value : values) {
    const bool bytes = value.kind() == Value::Kind::bytes;
    tensors.push_back(bytes ? Tensor::view(value.bytes().data(), {value.bytes().size()}) : value);
  }
  if (with_id) tensors.emplace_back(Tensor::view(&kMessageId, {}));
  return Value::list(std::move(tensors));
}

void time_message(benchmark::State& state, const std::vector<Value>& sent_values, Way way, bool checksums) {
  Wire wire;
  std::uint64_t wire_bytes = 0;
  for ([[maybe_unused]] auto iteration : state) {
    Frame sent;
    if (way == Way::chosen) {
      encode_frame(sent_values, {.checksums = checksums}, sent);
    } else {
      const Value packed = pack_for_zip(sent_values, way == Way::zip_with_id);
      encode_frame({&packed, 1}, {Mode::tensor_zip, checksums}, sent);
    }
    Frame received;
    wire.deliver(sent, received);
    const Preamble preamble = read_preamble(received);
    detail::Values values;
    decode(preamble, received, kLimits, values);
    const auto id = way == Way::zip_with_id ? *values[0].items().back().as<Tensor>().data<std::int64_t>()
                                            : static_cast<std::int64_t>(preamble.id);
    if (id != kMessageId) state.SkipWithError("the message lost its id");
    wire_bytes = sizeof preamble + preamble.body_bytes;
  }
  state.counters["wire_bytes"] = static_cast<double>(wire_bytes);
}

template <class... Args>
void add(const std::string& name, bool checksums, Args&&... args) {
  benchmark::RegisterBenchmark((checksums ? name + "/crc" : name).c_str(), std::forward<Args>(args)...);
}

void add_modes(const char* message, const std::vector<Value>& values, std::initializer_list<Mode> modes) {
  for (const bool checksums : {false, true}) {
    for (const Mode mode : modes) {
      // The first mode is the one that the library chooses, and choosing is part of its cost.
      const EncodeOptions options{mode == *modes.begin() ? std::nullopt : std::optional(mode), checksums};
      add(fmt::format("encode/{}/{}", message, to_string(mode)), checksums, time_encode, values, options);
      add(fmt::format("decode/{}/{}", message, to_string(mode)), checksums, time_decode, values, options);
    }
  }
}

void add_ways(const char* message, const std::vector<Value>& values) {
  for (const bool checksums : {false, true}) {
    for (const auto& [way, name] :
         {std::pair(Way::zip_with_id, "zip_with_id"), {Way::zip, "zip"}, {Way::chosen, "chosen"}}) {
      add(fmt::format("message/{}/{}", message, name), checksums, time_message, values, way, checksums);
    }
  }
}

void add_benchmarks() {
  using enum Mode;
  add_modes("ack", {}, {payload_only, pickle});
  add_modes("payload_64B", {payload(64)}, {payload_only, pickle});
  add_modes("payload_1MiB", {payload(1 << 20)}, {payload_only, pickle});
  add_modes("two_integers", {2, 3}, {pickle});
  add_modes("tensor_8B", {filled({2})}, {pickle});
  add_modes("tensor_1MiB", {filled({512, 512})}, {pickle});
  add_modes("list_of_one_tensor", {Value::list({filled({2})})}, {tensor_zip, pickle});
  add_modes("state_dict", {examples::mobilenet_state_dict()}, {tensor_zip, pickle});

  add_ways("ack", {});
  add_ways("payload_64B", {payload(64)});
  add_ways("payload_1MiB", {payload(1 << 20)});
  add_ways("tensor_8B", {filled({2})});
}

}  // namespace
}  // namespace tensorcall::serde

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  tensorcall::serde::add_benchmarks();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
