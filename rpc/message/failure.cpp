#include "rpc/message/failure.h"

#include <cxxabi.h>

#include <algorithm>
#include <typeinfo>

#include <fmt/core.h>

#include <tensorcall/detail/handler.h>
#include <tensorcall/error.h>

#include "core/os/system.h"
#include "core/trace/text.h"
#include "serde/codec.h"
#include "serde/control/control.h"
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

// Within `most` bytes, which leave room for the note.
std::string shortened(const std::string& text, std::size_t most) {
  if (text.size() <= most) return text;
  const std::string note = fmt::format("... ({} bytes)", text.size());
  return std::string(core::start_of(text, most - note.size())) + note;
}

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
  message.type_name = shortened(type_name, kMaxTypeName);
  if (!maker.empty()) message.__set_maker(shortened(maker, kMaxTypeName / 2));
  const std::uint64_t room = std::min(kMaxText, (max_bytes - 2 * kMaxTypeName) / (traceback.empty() ? 1 : 2));
  message.text = shortened(text, room);
  if (!traceback.empty()) message.__set_traceback(shortened(traceback, room));
  return message;
}

// A NUL would end the message, and other control characters would act on the terminal that shows it.
void Failure::raise(const std::string& call) const {
  std::string what = "the " + core::escaped(call);
  if (!maker.empty())
    what += fmt::format(" has no value to go on: the call of '{}'", core::escaped_name(maker));
  const std::string reason = core::escaped(text);
  switch (kind) {
    case Kind::unknown_function:
      throw UnknownFunctionError(
          fmt::format("{} failed: no such function is served there. {}", what, reason));
    case Kind::wrong_arguments:
      throw WrongArgumentsError(fmt::format("{} has wrong arguments: {}", what, reason));
    case Kind::serialization:
      throw SerializationError(fmt::format("{} failed: {}", what, reason), ran);
    case Kind::expired:
      if (ran) throw TimeoutError(fmt::format("{} timed out on the peer, which stopped it", what), true);
      throw TimeoutError(fmt::format("{} timed out in the peer's queue, and did not run", what));
    case Kind::device:
      throw DeviceError(fmt::format("{} failed: {}", what, reason), ran);
    case Kind::overloaded:
      throw OverloadedError(
          fmt::format("{} {}: {}", what, ran ? "ran, but its result was dropped" : "did not run", reason),
          ran);
    case Kind::lost:
      throw PeerLostError(fmt::format("{} failed: {}", what, reason));
    case Kind::timed_out:
      throw TimeoutError(fmt::format("{} failed: {}", what, reason));
    default:
      throw RemoteError(fmt::format("{} threw {}: {}{}{}", what, core::escaped_name(type_name), reason,
                                    traceback.empty() ? "" : "\n\n", core::escaped(traceback)),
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
