#include "transport/tensorpipe/message_codec.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "transport/parts.h"

namespace tensorcall::transport::pipes {
namespace {

// Small frames, and with them heartbeats, pass between two messages. Smaller ones lose up to a tenth.
constexpr std::size_t kMessageBytes = 8 << 20;
// A tensor costs several system calls on each side, so a shorter range is copied.
constexpr std::size_t kShortestTensor = 16 << 10;
// TensorPipe's ibv aborts the process over metadata that does not fit its ring of 2 MiB.
constexpr std::size_t kMostCopied = 1 << 20;

enum class Parcel : std::uint8_t { small = 0, first = 1, further = 2 };

[[noreturn]] void refuse_parcel() {
  throw SerializationError("the peer sent a malformed message by TensorPipe");
}

template <class T>
void append_to(std::string& bytes, const T& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <class T>
T take_from(std::string_view& bytes) {
  if (bytes.size() < sizeof(T)) refuse_parcel();
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes.remove_prefix(sizeof value);
  return value;
}

void fill_room(SpanQueue& room, std::string_view bytes) {
  if (bytes.size() > room.bytes()) refuse_parcel();
  room.fill_from(reinterpret_cast<const std::byte*>(bytes.data()), bytes.size());
}

std::shared_ptr<Frame> allocate_frame(std::string_view& table, const Intake& intake, SpanQueue& room) {
  const auto head = take_from<std::uint64_t>(table);
  const auto count = take_from<std::uint64_t>(table);
  if (count > table.size() / sizeof(std::uint64_t)) refuse_parcel();
  std::vector<std::uint64_t> sizes(count);
  std::uint64_t total = head;
  for (std::uint64_t& size : sizes) {
    size = take_from<std::uint64_t>(table);
    if (__builtin_add_overflow(total, size, &total)) refuse_parcel();
  }
  intake.check(head, count, total);
  auto frame = std::make_shared<Frame>();
  frame->head.resize(head);
  room.push(frame->head.data(), head);
  for (const std::uint64_t size : sizes) {
    frame->parts.push_back({intake.allocate(size, Device::cpu())});
    room.push(frame->parts.back().buffer.data(), size);
  }
  return frame;
}

}  // namespace

// Without a target, TensorPipe would ask the receiver for one, which takes a round trip.
tp::Message::Tensor tensor_at(void* data, std::size_t size) {
  return {.buffer = tp::CpuBuffer{data}, .length = size, .targetDevice = tp::Device(tp::kCpuDeviceType, 0)};
}

bool is_on_host(const tp::Descriptor::Tensor& tensor) {
  const tp::Device host(tp::kCpuDeviceType, 0);
  return tensor.sourceDevice == host && tensor.targetDevice && *tensor.targetDevice == host;
}

Packer::Packer(const Frame& frame) : is_small_(is_small(frame)) {
  append_to<std::uint64_t>(table_, frame.head.size());
  append_to<std::uint64_t>(table_, frame.buffer_count());
  for_each_buffer(frame, [&](auto /*parts*/, std::uint64_t size) { append_to(table_, size); });
  body_.push(frame.head.data(), frame.head.size());
  for (const Frame::Part& part : frame.parts) body_.push(part.buffer.data(), part.buffer.size());
}

// A tensor's metadata holds the bytes that were copied before it, and the message's those after the last.
tp::Message Packer::next(Counts received) {
  tp::Message message;
  append_to(message.metadata, is_small_ ? Parcel::small : table_.empty() ? Parcel::further : Parcel::first);
  append_to(message.metadata, received);
  message.metadata += std::exchange(table_, {});
  std::string copied;
  // A head in front of a tensor of just that size must not cause another message.
  const std::size_t most = body_.bytes() < kMessageBytes + kShortestTensor ? body_.bytes() : kMessageBytes;
  std::size_t count = 0;
  std::size_t to_copy = 0;
  for (auto span = body_.spans().begin(); count < most && to_copy < kMostCopied; ++span) {
    count = std::min(most, count + span->iov_len);
    if (span->iov_len < kShortestTensor) to_copy += span->iov_len;
  }
  body_.pop(count, [&](std::byte* data, std::size_t size) {
    if (is_small_ || size < kShortestTensor) {
      copied.append(reinterpret_cast<const char*>(data), size);
    } else {
      message.tensors.push_back(tensor_at(data, size));
      message.tensors.back().metadata = std::exchange(copied, {});
    }
  });
  message.metadata += copied;
  return message;
}

Unpacker::Step Unpacker::take(const tp::Descriptor& message, const Intake& intake) {
  std::string_view metadata = message.metadata;
  const auto parcel = take_from<Parcel>(metadata);
  Step step{.is_small = parcel == Parcel::small, .acknowledged = take_from<Counts>(metadata)};
  Open small;
  Open& open = step.is_small ? small : large_;
  if (parcel > Parcel::further || (parcel == Parcel::further) != (open.frame != nullptr) ||
      !message.payloads.empty())
    refuse_parcel();
  if (!open.frame) open.frame = allocate_frame(metadata, intake, open.room);

  for (const tp::Descriptor::Tensor& tensor : message.tensors) {
    fill_room(open.room, tensor.metadata);
    if (!is_on_host(tensor) || open.room.empty() || tensor.length > open.room.spans().front().iov_len)
      refuse_parcel();
    step.allocation.tensors.push_back({tp::CpuBuffer{open.room.spans().front().iov_base}});
    open.room.skip(tensor.length);
  }
  fill_room(open.room, metadata);
  step.completes_frame = open.room.empty();
  if (step.is_small && !step.completes_frame) refuse_parcel();
  step.frame = step.completes_frame ? std::exchange(open.frame, nullptr) : open.frame;
  return step;
}

Frame unpack_small(std::string metadata) {
  const Intake intake{.limits = {.max_tensors = std::numeric_limits<std::uint64_t>::max()}};
  return std::move(*Unpacker().take({.metadata = std::move(metadata)}, intake).frame);
}

}  // namespace tensorcall::transport::pipes
