#include "transport/shm/importer.h"

#include <cstring>

namespace tensorcall::transport {
namespace {

// The sender counts one as gone a little before the receiver may drop it.
constexpr std::size_t kMostKnown = 2 * kMostPassed;

bool passes_memory(Note::Type type) noexcept {
  return type == Note::Type::arena || type == Note::Type::gift_slab || type == Note::Type::shared_slab;
}

std::size_t offset_in(const Slab& slab, Note::Type type, std::uint32_t units, std::size_t size) {
  const std::size_t offset = units * offset_unit(type, slab.capacity());
  if (offset > slab.capacity() || size > slab.capacity() - offset)
    throw SerializationError("the peer referred to bytes beyond the end of a slab");
  return offset;
}

}  // namespace

Importer::Passed::~Passed() {
  if (arena) arena->close();
  if (gifts) gifts->close();
}

void Importer::read_notes() {
  // More than a socket holds, and still an end if the peer keeps writing.
  for (std::size_t count = 0; count < kMostKnown; ++count) {
    core::Descriptor file;
    const auto note = channel_.receive(file);
    if (!note) return;
    if (note->type == Note::Type::doorbell) continue;
    if (note->type == Note::Type::forget && forgotten_.size() < kMostKnown) {
      forgotten_.push_back(note->number);
    } else if (!passes_memory(note->type) || !file || passed_.size() == kMostKnown ||
               !passed_.try_emplace(note->number, note->type, std::move(file)).second) {
      throw SerializationError("the peer sent an unexpected note");
    }
  }
}

Buffer Importer::take(Location location, std::size_t size, const Intake& intake) {
  Passed& passed = find(static_cast<std::uint32_t>(location >> kOffsetBits));
  const auto units = static_cast<std::uint32_t>(location);
  if (passed.file) map(passed);
  if (passed.shares) {
    return {passed.shares->data() + offset_in(*passed.shares, passed.type, units, size), size,
            detail::make_ref<SlabHold>(passed.shares, size)};
  }
  Buffer buffer = passed.arena ? passed.arena->take(units * offset_unit(passed.type, 0), size)
                               : passed.gifts->take(offset_in(*passed.gifts, passed.type, units, size), size);
  if (passed.arena) bytes_received_ += size;
  if (!retention_->has_too_many_leftovers() && !(passed.arena && passed.arena->is_private())) return buffer;
  Buffer copy = intake.allocate(size, Device::cpu());
  std::memcpy(copy.data(), buffer.data(), size);
  return copy;
}

void Importer::drop_forgotten() {
  for (const std::uint32_t number : forgotten_) passed_.erase(number);
  forgotten_.clear();
}

void Importer::trim() {
  for (auto& [number, passed] : passed_) {
    if (passed.gifts) passed.gifts->trim();
  }
}

// The note was sent before the frame, so it is in the socket if it has not been read.
Importer::Passed& Importer::find(std::uint32_t number) {
  if (const auto known = passed_.find(number); known != passed_.end()) return known->second;
  read_notes();
  if (!passed_.contains(number)) throw SerializationError("the peer referred to memory that it never sent");
  return passed_.at(number);
}

void Importer::map(Passed& passed) const {
  core::Descriptor file = std::move(passed.file);
  if (passed.type == Note::Type::arena) {
    passed.arena = std::make_shared<ReceiveArena>(file, retention_);
  } else if (passed.type == Note::Type::gift_slab) {
    passed.gifts = GiftSlab::map(std::move(file), quota_.take(), retention_);
  } else {
    passed.shares = std::make_shared<Slab>(std::move(file), quota_.take(), true);
  }
}

}  // namespace tensorcall::transport
