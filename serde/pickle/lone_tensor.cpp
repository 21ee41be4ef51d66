#include "serde/pickle/lone_tensor.h"

#include <array>
#include <cstring>

#include <tensorcall/detail/value_access.h>

#include "serde/pickle/opcodes.h"
#include "serde/pickle/tensor_descriptor.h"

namespace tensorcall::serde {
namespace {

// The descriptor's length, in one byte, lies between the first and the descriptor.
constexpr std::array kBeforeLoneTensor = {Op::proto, Op{kMessageProtocol}, Op::short_binbytes};
constexpr std::array kAfterLoneTensor = {Op::binpersid, Op::tuple1, Op::stop};
constexpr std::size_t kAroundLoneTensor = sizeof kBeforeLoneTensor + 1 + sizeof kAfterLoneTensor;

// So that the longest descriptor still fits in the head's own room. Where the elements follow, each extent
// takes one byte.
constexpr std::size_t kMostLoneDimensions = 6;
constexpr std::size_t kLongestLoneId = 5 + kMostLoneDimensions * kMaxVarintBytes;
static_assert(kMostBytesInHead < 0x80 && 5 + kMostLoneDimensions + kMostBytesInHead <= kLongestLoneId);

// What is given or shared stays a buffer, by which the layers below know it.
bool fits_in_head(const Buffer& elements) noexcept {
  const detail::Storage* storage = elements.storage();
  return elements.size() != 0 && elements.size() <= kMostBytesInHead && elements.device().is_cpu() &&
         (storage == nullptr || (!storage->offered() && !elements.is_shared()));
}

}  // namespace

bool write_lone_tensor(std::span<const Value> values, Frame& frame) {
  if (values.size() != 1 || values[0].kind() != Value::Kind::tensor) return false;
  const detail::TensorBody& tensor = detail::ValueAccess::tensor(values[0]);
  if (tensor.layout != detail::Layout::contiguous || tensor.shape.size() > kMostLoneDimensions) return false;
  std::byte* stream = extend(frame.head, kAroundLoneTensor + kLongestLoneId);
  std::memcpy(stream, &kBeforeLoneTensor, sizeof kBeforeLoneTensor);
  std::byte* id = stream + sizeof kBeforeLoneTensor + 1;
  std::byte* end = descriptor::write(id, tensor, 0);
  if (fits_in_head(tensor.buffer)) {
    std::memcpy(end, tensor.data, tensor.nbytes);
    end += tensor.nbytes;
  } else {
    frame.parts.emplace_back().buffer = tensor.buffer;
  }
  id[-1] = static_cast<std::byte>(end - id);
  std::memcpy(end, &kAfterLoneTensor, sizeof kAfterLoneTensor);
  frame.head.resize(end + sizeof kAfterLoneTensor - frame.head.data());
  return true;
}

bool read_lone_tensor(ByteSpan stream, Frame& frame, const Limits& limits, detail::Values& values) {
  if (stream.size() <= kAroundLoneTensor) return false;
  const ByteSpan id = stream.subspan(sizeof kBeforeLoneTensor + 1, stream.size() - kAroundLoneTensor);
  if (std::memcmp(stream.data(), &kBeforeLoneTensor, sizeof kBeforeLoneTensor) != 0 ||
      std::to_integer<std::size_t>(stream[sizeof kBeforeLoneTensor]) != id.size() ||
      std::memcmp(id.data() + id.size(), &kAfterLoneTensor, sizeof kAfterLoneTensor) != 0 ||
      !descriptor::is_of_tensor(id) || frame.parts.size() > 1) {
    return false;
  }
  check_limit(stream.size(), limits.max_metadata_bytes, "max_metadata_bytes");
  check_limit(1, limits.max_tensors, "max_tensors");
  check_limit(1, limits.max_values, "max_values");
  values.emplace_back(frame.parts.empty() ? descriptor::read_with_elements(id)
                                          : descriptor::read(id, frame, {}));
  return true;
}

}  // namespace tensorcall::serde
