// How an error gets from the callee to the caller: as a kind, a type name and a text, never as an object.
#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>

#include <tensorcall/frame.h>

#include "serde/preamble.h"

namespace tensorcall::wire {
class Failure;
}  // namespace tensorcall::wire

namespace tensorcall::rpc {

struct Failure {
  // The numbers are those of FailureKind in control.thrift.
  enum class Kind : std::uint8_t {
    exception,
    unknown_function,
    wrong_arguments,
    serialization,
    expired,
    device,
    overloaded,
    lost,
    timed_out
  };

  // For what a handler threw, which may be a Failure.
  static Failure from(const std::exception_ptr& error);
  static Failure from(const wire::Failure& message);
  // Shortens the texts so that the message stays within `max_bytes`.
  wire::Failure to_wire(std::uint64_t max_bytes) const;

  // Throws the error that it stands for. `call` describes what failed.
  [[noreturn]] void raise(const std::string& call) const;

  Kind kind = Kind::exception;
  std::string text;
  std::string type_name;
  std::string traceback;
  // An exception implies it.
  bool ran = false;
  // The function that failed to make the value of a reference, if that is the cause.
  std::string maker;
};

// Fills an empty frame with a payload-only body.
void encode_bytes(std::string_view bytes, serde::Preamble& preamble, Frame& frame);
// The body of such a frame. Throws SerializationError if it has none.
std::string_view bytes_of(const Frame& frame);

// The frame stays within `max_bytes`.
void encode_failure(const Failure& failure, std::uint64_t max_bytes, serde::Preamble& preamble, Frame& frame);
// Throws SerializationError.
Failure decode_failure(const Frame& frame);

}  // namespace tensorcall::rpc
