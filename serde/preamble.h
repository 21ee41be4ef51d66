// The fixed-size start of every message. docs/wire-format.md describes each field.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

#include <tensorcall/frame.h>
#include <tensorcall/mode.h>

namespace tensorcall::serde {

static_assert(std::endian::native == std::endian::little, "the wire format is written as it lies in memory");

inline constexpr std::uint8_t kWireVersion = 5;

enum class Kind : std::uint8_t {
  request = 0,
  one_way = 1,
  // The item of the stream `id` that has the number `function`, counted from 0.
  item = 2,
  // To a stream, this and a failure have the count of its items in `function`.
  reply = 3,
  // The body is a Thrift Failure. It answers the request `id`.
  failure = 4,
  // The body is a Thrift Failure. A one-way call of `function` failed.
  one_way_failure = 5,
  // The request `id` will never arrive. `function` holds the credit that it was charged.
  withdrawal = 6,
  // `id` one-way calls have finished so far.
  credit = 7,
  // Asks for a `credit` message once `id` bytes of credit have been freed in all.
  credit_wanted = 8,
  // The body is a Thrift Control.
  control = 9,
  // Says only that the sender is alive.
  heartbeat = 10,
  // Nobody waits for the answer to the request `id` any more.
  cancellation = 11,
  // The sender takes no new requests, and asks for `drained`.
  leaving = 12,
  // The sender has no request under way, and makes no more.
  drained = 13,
  // The sender has read `id` bytes of replies and failures so far.
  receipt = 14,
  // The owners know that the sender holds the references in the request `id`, or in the reply to it.
  request_references_held = 15,
  reply_references_held = 16,
  // The same for an item. `id` is from `item_id`.
  item_references_held = 17,
  // A call of `function` waits for credit. Asks for an `overdraft` once no request of that function holds
  // any, and those up to `id` have all arrived.
  overdraft_wanted = 18,
  // One call of `function` may come without credit. The requests up to `id` have been taken into account.
  overdraft = 19,
  // A call of `function` would like to overtake others. Asks for an `order`.
  order_wanted = 20,
  // `id` says which calls those of `function` must stay behind.
  order = 21,
  // The consumer has taken `function` items of the stream `id` so far, and wants those that are held back.
  demand = 22,
  // The request `id` is about to time out. Asks for its `status`, through up to `function` nested calls.
  status_wanted = 23,
  // The body says in words what the request `id` is waiting for. It replaces any earlier one.
  status = 24,
};

struct Preamble {
  // The body carries CRC-32s.
  static constexpr std::uint8_t kChecksums = 1;
  // The request is for a stream.
  static constexpr std::uint8_t kStream = 2;
  // The request's buffers come through a relay. In their place it has one, which says how to get them.
  static constexpr std::uint8_t kRelayed = 4;
  // The request is a later attempt to make a reference's value. Its sender's requests that still wait were
  // made after it, and may be waiting for that value.
  static constexpr std::uint8_t kRetriedMaker = 8;
  // The caller has lent memory for the reply, whose head should therefore describe all of its tensors.
  static constexpr std::uint8_t kHasDestination = 16;
  static constexpr std::uint8_t kAllFlags = 31;

  std::uint8_t version = kWireVersion;
  Kind kind = Kind::request;
  Mode mode = Mode::payload_only;
  std::uint8_t flags = 0;
  // An Extension between the preamble and the body, which a reader may skip.
  std::uint32_t extension_bytes = 0;
  std::uint64_t id = 0;
  std::uint64_t function = 0;
  // Until the deadline; 0 means none.
  std::uint64_t remaining_us = 0;
  // Credit that the sender has freed on this connection so far, in bytes.
  std::uint64_t credit = 0;
  // All that follows the extension, in the head and in the parts.
  std::uint64_t body_bytes = 0;
};

static_assert(sizeof(Preamble) == 48);

// Tells an item from all others that are under way on its connection.
constexpr std::uint64_t item_id(const Preamble& item) noexcept {
  return std::rotl(item.id, 32) ^ item.function;
}

// 64-bit FNV-1a of the name.
constexpr std::uint64_t function_id(std::string_view name) noexcept {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char c : name) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  return hash;
}

// Fills the room that `encode` left at the start of the head.
inline void write_preamble(const Preamble& preamble, Frame& frame) noexcept {
  std::memcpy(frame.head.data(), &preamble, sizeof preamble);
}

// Throws SerializationError for an unknown version, kind, mode or flag, or lengths that do not match the
// frame.
Preamble read_preamble(const Frame& frame);

}  // namespace tensorcall::serde
