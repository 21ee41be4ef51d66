#include "transport/cuda/receiver.h"

#include <libdeflate.h>

#include "transport/cuda/pinned.h"

namespace tensorcall::transport::cuda {
namespace {

// If the GPU falls further behind than this, the driver's own staging slows the connection down to its pace.
constexpr long kMostPinnedChunks = 16;

bool is_chunk(const Frame& frame) { return is_note(frame) && NoteReader(frame).type() == NoteType::chunk; }

Buffer copy_into(Buffer room, const Buffer& bytes) {
  std::memcpy(room.data(), bytes.data(), bytes.size());
  return room;
}

}  // namespace

Receiver::Receiver(Wire& wire, std::shared_ptr<Mailbox> mailbox, std::shared_ptr<const Pairing> pairing)
    : wire_(wire), pairing_(std::move(pairing)), borrower_(wire, std::move(mailbox), pairing_) {}

// A buffer gets its memory before its frame's head is known, so a chunk can only be told by its size.
Connection::Step Receiver::read(Frame& frame, const Intake& intake) {
  if (upload_target_ == nullptr) return wire_->receive(frame, intake);
  const auto allocate = [this, &intake](std::size_t size, Device device) {
    try {
      if (size == kChunkBytes && !incoming_.empty() && may_pin())
        return allocate_pinned(*upload_target_, size);
    } catch (const DeviceError&) {
      // Any memory will do, more slowly.
    }
    return intake.allocate(size, device);
  };
  const Connection::Step step = wire_->receive(frame, {intake.limits, allocate});
  if (step != Connection::Step::frame || is_chunk(frame)) return step;
  for (auto& [buffer, continues] : frame.parts) {
    if (buffer.size() == kChunkBytes && is_pinned(buffer))
      buffer = copy_into(intake.allocate(kChunkBytes, Device::cpu()), buffer);
  }
  return step;
}

bool Receiver::on_note(Frame& frame, const Intake& intake) {
  Frame note = std::exchange(frame, {});
  NoteReader reader(note);
  switch (reader.type()) {
    case NoteType::message: {
      const auto message = reader.read<Message>();
      on_message(message, reader, note, intake);
      return finish(message.id, frame);
    }
    case NoteType::chunk: {
      const std::uint64_t message = reader.read<Chunk>().message;
      on_chunk(note, incoming_[message]);
      return finish(message, frame);
    }
    case NoteType::knock:
      borrower_.on_knock();
      return false;
    case NoteType::probe:
      borrower_.on_probe(reader.read<Probe>());
      return false;
    case NoteType::collect:
      borrower_.on_collect();
      return false;
    default:
      expect(reader.type() == NoteType::forget);
      borrower_.on_forget(reader.read<std::uint64_t>());
      return false;
  }
}

void Receiver::on_message(const Message& message, NoteReader& reader, Frame& note, const Intake& intake) {
  Incoming& incoming = incoming_[message.id];
  expect(!incoming.arrival && message.entries != 0);
  incoming.arrival = detail::make_ref<Arrival>(pairing_);
  Arrival& arrival = *incoming.arrival;

  Frame::Parts& parts = incoming.frame.parts;
  Frame::Part* host_part = note.parts.begin();
  std::uint64_t size = note.size();
  for (std::uint32_t i = 0; i != message.entries; ++i) {
    const auto entry = reader.read<Entry>();
    while (parts.size() < entry.index && host_part != note.parts.end())
      parts.push_back(std::move(*host_part++));
    expect(parts.size() == entry.index && entry.path <= CudaPath::host &&
           !__builtin_add_overflow(size, entry.size, &size));
    parts.push_back({Buffer(nullptr, entry.size, incoming.arrival, Device::cuda(entry.source))});
    if (message.error_bytes != 0) continue;
    if (entry.path == CudaPath::host) {
      arrival.add_streamed(entry, borrower_.route_from(entry.source));
    } else {
      borrower_.borrow(entry, arrival);
    }
    pairing_->tally->count_received(entry.path);
  }
  while (host_part != note.parts.end()) parts.push_back(std::move(*host_part++));
  if (message.error_bytes != 0)
    arrival.fail(std::make_exception_ptr(DeviceError(reader.text(message.error_bytes))));
  incoming.frame.head.append(reader.rest());

  intake.check(note.head.size(), parts.size(), size);
  incoming.bytes_to_come = arrival.allocate(intake);
  if (arrival.upload_target() != nullptr) upload_target_ = arrival.upload_target();
  for (Frame& chunk : std::exchange(incoming.early_chunks, {})) on_chunk(chunk, incoming);
}

void Receiver::on_chunk(Frame& note, Incoming& incoming) {
  if (!incoming.arrival) return incoming.early_chunks.push_back(std::move(note));
  Arrival& arrival = *incoming.arrival;
  NoteReader reader(note);
  const auto chunk = reader.read<Chunk>();
  expect(chunk.size != 0 && chunk.size <= incoming.bytes_to_come);
  incoming.bytes_to_come -= chunk.size;
  if (note.parts.empty())
    return arrival.fail(std::make_exception_ptr(DeviceError("the sender " + reader.text())));

  Buffer bytes = std::move(note.parts[0].buffer);
  expect(bytes.size() == chunk.size && chunk.size <= kChunkBytes);
  if (chunk.has_crc != 0 && chunk.crc != libdeflate_crc32(0, bytes.data(), bytes.size())) {
    return arrival.fail(std::make_exception_ptr(
        SerializationError("a CUDA tensor was corrupted on its way: it does not match its checksum")));
  }
  try {
    if (arrival.upload_target() != nullptr && !is_pinned(bytes) && may_pin())
      bytes = copy_into(allocate_pinned(*arrival.upload_target(), bytes.size()), bytes);
  } catch (const DeviceError&) {
    // Any memory will do, more slowly.
  }
  arrival.fill(chunk.offset, bytes, uploading_);
}

bool Receiver::finish(std::uint64_t message, Frame& frame) {
  Incoming& incoming = incoming_.at(message);
  if (!incoming.arrival || incoming.bytes_to_come != 0) return false;
  incoming.arrival->seal();
  frame = std::move(incoming.frame);
  incoming_.erase(message);
  return true;
}

bool Receiver::may_pin() const noexcept { return uploading_.use_count() <= kMostPinnedChunks; }

}  // namespace tensorcall::transport::cuda
