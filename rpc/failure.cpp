#include "rpc/failure.h"

#include <cxxabi.h>

#include <algorithm>
#include <typeinfo>

#include <fmt/core.h>

#include <tensorcall/detail/handler.h>
#include <tensorcall/error.h>

#include "core/system.h"
#include "serde/codec.h"
#include "serde/control.h"
#include "serde/control_types.h"

namespace tensorcall {

void detail::throw_wrong_count(std::size_t expected, std::size_t given) {
  throw WrongArgumentsError(
      fmt::format("it takes {} argument{}, and got {}", expected, expected == 1 ? "" : "s", given));
}

void detail::throw_wrong_argument(std::size_t index, const std::exception& mismatch) {
  throw WrongArgumentsError(fmt::format("argument {}: {}", index + 1, mismatch.what()));
}

namespace rpc {
namespace {

constexpr std::size_t kMaxTypeName = 256;
constexpr std::uint64_t kMaxText = std::uint64_t{1} << 20;

static_assert(static_cast<int>(Failure::Kind::timed_out) == wire::FailureKind::TIMED_OUT);

}  // namespace

Failure Failure::from(const std::exception_ptr& error) {
  try {
    if (!error) throw UsageError("Responder::fail was given no exception");
    std::rethrow_exception(error);
  } catch (const Failure& failure) {
    return failure;
  } catch (const std::exception& exception) {
    return {.text = exception.what(), .type_name = core::name_of(typeid(exception))};
  } catch (...) {
    return {.text = "not a std::exception", .type_name = core::name_of(*abi::__cxa_current_exception_type())};
  }
}

// A kind from a later release counts as an exception.
Failure Failure::from(const wire::Failure& message) {
  const bool is_known = message.kind >= 0 && message.kind <= wire::FailureKind::TIMED_OUT;
  return {is_known ? static_cast<Kind>(message.kind) : Kind::exception,
          message.text,
          message.type_name,
          message.traceback,
          message.ran,
          message.maker};
}

wire::Failure Failure::to_wire(std::uint64_t max_bytes) const {
  wire::Failure message;
  message.kind = static_cast<std::int32_t>(kind);
  message.ran = ran;
  message.type_name = type_name.substr(0, kMaxTypeName);
  if (!maker.empty()) message.__set_maker(maker.substr(0, kMaxTypeName / 2));
  const std::uint64_t room = std::min(kMaxText, (max_bytes - 2 * kMaxTypeName) / (traceback.empty() ? 1 : 2));
  message.text = text.substr(0, room);
  if (!traceback.empty()) message.__set_traceback(traceback.substr(0, room));
  return message;
}

void Failure::raise(const std::string& call) const {
  const std::string what = maker.empty()
                               ? "the " + call
                               : fmt::format("the {} has no value to go on: the call of '{}'", call, maker);
  switch (kind) {
    case Kind::unknown_function:
      throw UnknownFunctionError(fmt::format("{} failed: no such function is served there. {}", what, text));
    case Kind::wrong_arguments:
      throw WrongArgumentsError(fmt::format("{} has wrong arguments: {}", what, text));
    case Kind::serialization:
      throw SerializationError(fmt::format("{} failed: {}", what, text), ran);
    case Kind::expired:
      throw TimeoutError(fmt::format("{} timed out in the peer's queue, and did not run", what));
    case Kind::device:
      throw DeviceError(fmt::format("{} failed: {}", what, text), ran);
    case Kind::overloaded:
      throw OverloadedError(
          fmt::format("{} {}: {}", what, ran ? "ran, but its result was dropped" : "did not run", text), ran);
    case Kind::lost:
      throw PeerLostError(fmt::format("{} failed: {}", what, text));
    case Kind::timed_out:
      throw TimeoutError(fmt::format("{} failed: {}", what, text));
    default:
      throw RemoteError(fmt::format("{} threw {}: {}{}{}", what, type_name, text,
                                    traceback.empty() ? "" : "\n\n", traceback),
                        type_name, text, traceback);
  }
}

void encode_bytes(std::string_view bytes, serde::Preamble& preamble, Frame& frame) {
  const Value body = Bytes(bytes);
  serde::encode({&body, 1}, {}, preamble, frame);
}

std::string_view bytes_of(const Frame& frame) {
  if (frame.parts.size() != 1) throw SerializationError("the peer sent a control message without a body");
  const Buffer& body = frame.parts[0].buffer;
  return {reinterpret_cast<const char*>(body.data()), body.size()};
}

void encode_failure(const Failure& failure, std::uint64_t max_bytes, serde::Preamble& preamble,
                    Frame& frame) {
  encode_bytes(serde::to_thrift(failure.to_wire(max_bytes)), preamble, frame);
}

Failure decode_failure(const Frame& frame) {
  return Failure::from(serde::from_thrift<wire::Failure>(std::as_bytes(std::span(bytes_of(frame)))));
}

}  // namespace rpc
}  // namespace tensorcall
