#include "tests/fuzz/support.h"

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <new>
#include <random>

#include <tensorcall/convert.h>

#include "serde/pickle/opcodes.h"
#include "transport/parts.h"

namespace tensorcall::fuzz {
namespace {

using Access = detail::ValueAccess;
using Kind = Value::Kind;

// Reads each container once, and adds up what writing or comparing the values would cost.
class Walk {
 public:
  std::uint64_t cost(std::span<const Value> values) {
    std::uint64_t total = 0;
    for (const Value& value : values) total += cost(value);
    return total;
  }

 private:
  std::uint64_t cost(std::span<const Value::Entry> entries) {
    std::uint64_t total = 0;
    for (const auto& [key, value] : entries) total += cost(key) + cost(value);
    return total;
  }

  std::uint64_t cost(const Value& value) {
    if (value.kind() == Kind::tensor) return 1 + cost(Access::tensor(value));
    if (value.kind() >= Kind::list) {
      std::uint64_t& known = costs_[&Access::container(value)];
      if (known != 0) return known;
      return known = 1 + (value.kind() < Kind::dict ? cost(value.items())
                                                    : cost(value.entries()) + cost(value.attributes()));
    }
    if (value.kind() < Kind::text && value.kind() != Kind::big_integer) return 1;
    require_readable(Access::bytes(value));
    return 1 + Access::bytes(value).size() / kBytesPerValue;
  }

  static std::uint64_t cost(const detail::TensorBody& tensor) {
    require_readable(tensor.buffer.bytes());
    if (tensor.numel == 0) return 0;
    // Worked out here again, and wide enough not to overflow.
    const __int128_t size = element_size(tensor.dtype);
    __int128_t lowest = tensor.data - tensor.buffer.data();
    __int128_t end = lowest + size;
    for (std::size_t i = 0; i != tensor.shape.size(); ++i)
      (tensor.strides[i] < 0 ? lowest : end) += size * (tensor.shape[i] - 1) * tensor.strides[i];
    require(lowest >= 0 && end <= tensor.buffer.size(), "a tensor's elements lie in its buffer");
    return std::min<std::uint64_t>(tensor.numel, std::uint64_t{1} << 32) / 4;
  }

  static constexpr std::size_t kBytesPerValue = 64;

  std::map<const detail::ContainerBody*, std::uint64_t> costs_;
};

Value with_traits(const Tensor& tensor, std::uint8_t traits) {
  return Access::make(Kind::tensor,
                      detail::make_ref<const detail::TensorBody>(Buffer(tensor.buffer()), tensor.dtype(),
                                                                 tensor.shape(), Shape(), traits));
}

}  // namespace

void require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "ERROR: it does not hold that %s\n", promise);
  std::abort();
}

Buffer exact_buffer(std::size_t size) {
  static constexpr std::align_val_t kAlignment{Buffer::kAlignment};
  const std::shared_ptr<void> memory(::operator new(size, kAlignment),
                                     [](void* data) { ::operator delete(data, kAlignment); });
  std::memset(memory.get(), 0, size);
  return Buffer::adopt(memory.get(), size, memory);
}

Buffer exact_copy(ByteSpan bytes) {
  Buffer copy = exact_buffer(bytes.size());
  std::copy(bytes.begin(), bytes.end(), copy.data());
  return copy;
}

// AddressSanitizer checks the whole range of a memcpy.
void require_readable(ByteSpan bytes) {
  static const Buffer kSink = exact_buffer(std::size_t{64} << 10);
  for (std::size_t done = 0; done < bytes.size(); done += kSink.size())
    std::memcpy(kSink.data(), bytes.data() + done, std::min(kSink.size(), bytes.size() - done));
}

void require_sound(std::span<const Value> values) {
  // A file may rightly hold a tensor that repeats one element 2^60 times.
  if (Walk().cost(values) > kLimits.max_values) return;
  Frame frame = delivered(encoded(values, {.checksums = values.size() % 2 == 0}));
  detail::Values again;
  serde::decode(serde::read_preamble(frame), frame, {.max_depth = serde::kMaxDepth}, again);
  require(std::equal(values.begin(), values.end(), again.begin(), again.end()),
          "values are equal after being encoded again");
}

Tensor sample_tensor(const Shape& shape, DType dtype) {
  return {exact_buffer(detail::byte_size(shape, dtype)), dtype, shape};
}

std::vector<std::vector<Value>> sample_messages() {
  const Tensor weight = sample_tensor({2, 3});
  const Tensor transposed(sample_tensor({6}, DType::int16).buffer(), DType::int16, {2, 3}, {1, 2});
  const Value shared = Value::list({1, "shared"});
  Access::container(shared).aliased = true;
  const Bytes large(exact_buffer(4097));
  return {
      {},
      {Bytes("payload")},
      {weight},
      {Value(), true, false, 255, 65535, -1, INT64_MIN, UINT64_MAX, 0.1, std::complex(1.5, -2.0)},
      {"naïve ☃ 😀", std::string(256, 'a'), Bytes("bytes"), Value::bytearray(Bytes("array"))},
      {large, Value::bytearray(large)},
      {Value::set({1, "two"}), Value::frozenset({3, Value::tuple({4})}),
       Value::dict({{1, Value::tuple({})}})},
      {Value::list({shared, Value::tuple({shared, shared})})},
      {weight, transposed, weight, with_traits(sample_tensor({2}, DType::complex64), detail::kConjugate)},
      {Access::tagged(detail::Tag::torch_size, {2, 3}),
       Access::tagged(detail::Tag::counter, {Value::dict({})})},
      {Value::list(
          {with_traits(weight, detail::kTorch), with_traits(sample_tensor({1, 1, 1, 300}), detail::kTorch)})},
      {Value::ordered_dict({{"weight", weight},
                            {"transposed", transposed},
                            {"tied", weight},
                            {"steps", sample_tensor({}, DType::int64)},
                            {"empty", sample_tensor({0, 4})},
                            {"scales", sample_tensor({5}, DType::float8_e4m3fn)},
                            {"more scales", sample_tensor({1}, DType::float8_e4m3fn)}},
                           {{"_metadata", Value::dict({{"version", 1}})}})},
  };
}

Frame encoded(std::span<const Value> values, const serde::EncodeOptions& options) {
  Frame frame;
  serde::Preamble preamble;
  serde::encode(values, options, preamble, frame);
  serde::write_preamble(preamble, frame);
  return frame;
}

Frame delivered(const Frame& sent) {
  Frame frame{.head = sent.head};
  transport::for_each_buffer(sent, [&](std::span<const Frame::Part> parts, std::size_t size) {
    std::byte* next = frame.parts.emplace_back(Frame::Part{exact_buffer(size)}).buffer.data();
    for (const Frame::Part& part : parts) next = std::copy_n(part.buffer.data(), part.buffer.size(), next);
  });
  return frame;
}

}  // namespace tensorcall::fuzz

// In place of the kernel's, so that nonces and slab ids do not keep a run from being repeated.
extern "C" int getentropy(void* buffer, std::size_t length) {
  static std::minstd_rand random;
  std::generate_n(static_cast<std::uint8_t*>(buffer), length, std::ref(random));
  return 0;
}

// NOLINTBEGIN(readability-identifier-naming)

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  // At the end of `ulimit -t`, this has libFuzzer report and exit. Its own limit is on wall-clock time.
  std::signal(SIGXCPU, [](int) { std::raise(SIGUSR1); });
  const char* corpus = std::getenv("WRITE_SEEDS_TO");
  if (corpus == nullptr) return 0;
  int number = 0;
  for (const std::string& seed : tensorcall::fuzz::seeds())
    tensorcall::fuzz::require(!!(std::ofstream(fmt::format("{}/seed-{}", corpus, number++)) << seed),
                              "the corpus can be written");
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  tensorcall::fuzz::test_one(std::as_bytes(std::span(data, size)));
  return 0;
}

// NOLINTEND(readability-identifier-naming)
