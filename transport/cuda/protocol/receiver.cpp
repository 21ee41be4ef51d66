#include "transport/cuda/protocol/receiver.h"

#include <libdeflate.h>

#include "transport/cuda/memory/direct_buffer.h"

namespace tensorcall::transport::cuda {
namespace {

// If the GPU falls further behind than this, the driver's own staging slows the connection down to its pace.
constexpr long kMostPinnedChunks = 16;

bool is_chunk(const Frame& frame) { return is_note(frame) && NoteReader(frame).type() == NoteType::chunk; }

Buffer copy_into(Buffer room, const Buffer& bytes) {
  std::memcpy(room.data(), bytes.data(), bytes.size());
  return room;
}

void check_crc(const Buffer& bytes, std::uint64_t crc, PendingTensors& arrival) {
  if (crc == libdeflate_crc32(0, bytes.data(), bytes.size())) return;
  arrival.fail(std::make_exception_ptr(
      SerializationError("a CUDA tensor was corrupted on its way: it does not match its checksum")));
}

}  // namespace

Receiver::Receiver(Wire& wire, std::shared_ptr<TaskInbox> inbox, std::shared_ptr<const PeerConfig> config)
    : wire_(wire),
      config_(std::move(config)),
      inbox_(std::move(inbox)),
      importer_(wire, inbox_, config_),
      pinned_(inbox_, *config_) {
  if (DeviceCarrier* carrier = wire.device_carrier())
    carrier->place_with(std::bind_front(&Receiver::place, this));
}

// A chunk that comes before its message has memory, or that has a checksum, goes through the host.
Buffer Receiver::place(std::span<const std::byte> head, std::size_t size) const {
  if (head.size() != 2 + sizeof(Chunk)) return {};
  Frame note;
  note.head.append(head);
  if (!is_chunk(note)) return {};
  const auto chunk = NoteReader(note).read<Chunk>();
  const auto incoming = incoming_.find(chunk.message);
  if (incoming == incoming_.end() || !incoming->second.arrival || chunk.has_crc != 0 || chunk.size != size)
    return {};
  return incoming->second.arrival->place_of(chunk.offset, size);
}

// A buffer gets its memory before its frame's head is known, so a chunk can only be told by its size.
Connection::Step Receiver::read(Frame& frame, const Intake& intake) {
  if (upload_target_ == nullptr) return wire_->receive(frame, intake);
  const auto allocate = [this, &intake](std::size_t size, Device device) {
    std::optional<Buffer> pinned =
        size == kChunkBytes && !incoming_.empty() ? take_pinned(size) : std::nullopt;
    return pinned ? std::move(*pinned) : intake.allocate(size, device);
  };
  const Connection::Step step = wire_->receive(frame, {intake.limits, allocate, intake.place});
  if (step != Connection::Step::frame || is_chunk(frame)) return step;
  for (auto& [buffer, continues] : frame.parts) {
    if (buffer.size() == kChunkBytes && is_pinned(buffer))
      buffer = copy_into(intake.allocate(kChunkBytes, Device::cpu()), buffer);
  }
  return step;
}

void Receiver::on_note(Frame note, const Intake& intake) {
  NoteReader reader(note);
  switch (reader.type()) {
    case NoteType::message:
      return on_message(reader.read<Message>(), reader, note, intake);
    case NoteType::chunk:
    case NoteType::slice: {
      const std::uint64_t message = reader.read<Chunk>().message;
      on_chunk(note, incoming_[message]);
      return finish(message);
    }
    case NoteType::knock:
      return importer_.on_knock();
    case NoteType::probe:
      return importer_.on_probe(reader.read<Probe>());
    case NoteType::collect:
      return importer_.on_collect();
    default:
      expect(reader.type() == NoteType::forget);
      return importer_.on_forget(reader.read<std::uint64_t>());
  }
}

Frame Receiver::take_frame() {
  Frame frame = std::move(whole_.front());
  whole_.pop_front();
  return frame;
}

void Receiver::on_message(const Message& message, NoteReader& reader, Frame& note, const Intake& intake) {
  Incoming& incoming = incoming_[message.id];
  expect(incoming.frame.parts.empty() && message.entries != 0);
  const auto shared = detail::make_ref<PendingTensors>(config_);
  PendingTensors& arrival = *shared;

  Frame::Parts& parts = incoming.frame.parts;
  Frame::Part* host_part = note.parts.begin();
  std::uint64_t size = note.size();
  for (std::uint32_t i = 0; i != message.entries; ++i) {
    const auto entry = reader.read<Entry>();
    while (parts.size() < entry.index && host_part != note.parts.end())
      parts.push_back(std::move(*host_part++));
    expect(parts.size() == entry.index && entry.path <= CudaPath::host &&
           (entry.is_inline != 0 || !__builtin_add_overflow(size, entry.size, &size)));
    parts.push_back({Buffer(nullptr, entry.size, shared, Device::cuda(entry.source))});
    if (message.error_bytes != 0) continue;
    if (entry.is_inline != 0) {
      expect(host_part != note.parts.end() && host_part->buffer.size() == entry.size &&
             host_part->buffer.device().is_cpu());
      check_crc(host_part->buffer, entry.block, arrival);
      arrival.add_inline(entry, importer_.route_from(entry.source), std::move(host_part++->buffer));
    } else if (entry.loan == 0) {
      arrival.add_streamed(entry, importer_.route_from(entry.source));
    } else if (std::optional<PendingTensors::Lent> lent = importer_.borrow(entry, arrival)) {
      arrival.add_lent(std::move(*lent));
    }
    config_->counters->count_received(entry.path);
  }
  while (host_part != note.parts.end()) parts.push_back(std::move(*host_part++));
  if (message.error_bytes != 0)
    arrival.fail(std::make_exception_ptr(DeviceError(reader.text(message.error_bytes))));
  incoming.frame.head.append(reader.rest());

  intake.check(note.head.size(), parts.size(), size);
  if (arrival.allocate_at_once(intake)) return on_allocated(message.id, shared);
  config_->run_elsewhere([this, id = message.id, shared, inbox = inbox_] {
    shared->allocate_slowly();
    inbox->post([this, id, shared] { on_allocated(id, shared); });
  });
}

void Receiver::on_allocated(std::uint64_t message, detail::Ref<PendingTensors> arrival) {
  Incoming& incoming = incoming_.at(message);
  incoming.bytes_to_come = arrival->streamed_bytes();
  if (arrival->upload_target() != nullptr) {
    upload_target_ = arrival->upload_target();
    prepare_carrier(wire_, *upload_target_);
  }
  incoming.arrival = std::move(arrival);
  for (Frame& chunk : std::exchange(incoming.early_chunks, {})) on_chunk(chunk, incoming);
  finish(message);
}

void Receiver::on_chunk(Frame& note, Incoming& incoming) {
  if (!incoming.arrival) return incoming.early_chunks.push_back(std::move(note));
  PendingTensors& arrival = *incoming.arrival;
  NoteReader reader(note);
  const auto chunk = reader.read<Chunk>();
  expect(chunk.size != 0 && chunk.size <= incoming.bytes_to_come &&
         chunk.offset <= arrival.streamed_bytes() - chunk.size);
  incoming.bytes_to_come -= chunk.size;
  if (reader.type() == NoteType::slice) return on_slice(chunk, reader.read<Entry>(), incoming);
  if (note.parts.empty())
    return arrival.fail(std::make_exception_ptr(DeviceError("the sender " + reader.text())));

  Buffer bytes = std::move(note.parts[0].buffer);
  expect(bytes.size() == chunk.size && chunk.size <= kLargestDeviceBytes);
  if (!bytes.device().is_cpu()) return;
  if (chunk.has_crc != 0) check_crc(bytes, chunk.crc, arrival);
  if (arrival.has_failed()) return;
  if (arrival.upload_target() != nullptr && bytes.size() <= kChunkBytes && !is_pinned(bytes)) {
    if (std::optional<Buffer> pinned = take_pinned(bytes.size()))
      bytes = copy_into(std::move(*pinned), bytes);
  }
  arrival.fill(chunk.offset, bytes, uploading_);
}

void Receiver::on_slice(const Chunk& chunk, const Entry& entry, Incoming& incoming) {
  expect(entry.size == chunk.size);
  std::optional<PendingTensors::Lent> slice = importer_.borrow(entry, *incoming.arrival);
  if (!slice || incoming.arrival->has_failed()) return;
  ++incoming.slices_being_copied;
  config_->run_elsewhere(
      [this, chunk, slice = std::move(*slice), arrival = incoming.arrival, inbox = inbox_] {
        inbox->post([this, message = chunk.message, error = arrival->copy_slice(chunk.offset, slice)] {
          Incoming& copied = incoming_.at(message);
          if (error) copied.arrival->fail(error);
          --copied.slices_being_copied;
          finish(message);
        });
      });
}

void Receiver::finish(std::uint64_t message) {
  Incoming& incoming = incoming_.at(message);
  if (!incoming.arrival || incoming.bytes_to_come != 0 || incoming.slices_being_copied != 0) return;
  incoming.arrival->seal();
  whole_.push_back(std::move(incoming.frame));
  incoming_.erase(message);
}

// Without it, any memory will do, more slowly.
std::optional<Buffer> Receiver::take_pinned(std::size_t size) {
  try {
    return uploading_.use_count() <= kMostPinnedChunks ? pinned_.take(*upload_target_, size) : std::nullopt;
  } catch (const DeviceError&) {
    return std::nullopt;
  }
}

}  // namespace tensorcall::transport::cuda
