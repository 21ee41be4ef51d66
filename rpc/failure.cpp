#include "rpc/failure.h"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <typeinfo>

#include <fmt/core.h>

#include <tensorcall/detail/handler.h>
#include <tensorcall/error.h>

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

static_assert(static_cast<int>(Failure::Kind::overloaded) == wire::FailureKind::OVERLOADED);

std::string name_of(const std::type_info& type) {
  const std::unique_ptr<char, decltype(&std::free)> name(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), &std::free);
  return name ? name.get() : type.name();
}

}  // namespace

Failure Failure::from(const std::exception_ptr& error) {
  try {
    if (!error) throw UsageError("Responder::fail was given no exception");
    std::rethrow_exception(error);
  } catch (const Failure& failure) {
    return failure;
  } catch (const std::exception& exception) {
    return {.text = exception.what(), .type_name = name_of(typeid(exception))};
  } catch (...) {
    return {.text = "not a std::exception", .type_name = name_of(*abi::__cxa_current_exception_type())};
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
  wire::Failure message;
  message.kind = static_cast<std::int32_t>(failure.kind);
  message.ran = failure.ran;
  message.type_name = failure.type_name.substr(0, kMaxTypeName);
  const std::uint64_t room = (max_bytes - 2 * kMaxTypeName) / (failure.traceback.empty() ? 1 : 2);
  message.text = failure.text.substr(0, std::min(kMaxText, room));
  if (!failure.traceback.empty())
    message.__set_traceback(failure.traceback.substr(0, std::min(kMaxText, room)));
  encode_bytes(serde::to_thrift(message), preamble, frame);
}

void throw_failure(const Frame& frame, const std::string& call) {
  const auto failure = serde::from_thrift<wire::Failure>(std::as_bytes(std::span(bytes_of(frame))));
  switch (failure.kind) {
    case wire::FailureKind::UNKNOWN_FUNCTION:
      throw UnknownFunctionError(
          fmt::format("the {} failed: no such function is served there. {}", call, failure.text));
    case wire::FailureKind::WRONG_ARGUMENTS:
      throw WrongArgumentsError(fmt::format("the {} has wrong arguments: {}", call, failure.text));
    case wire::FailureKind::SERIALIZATION:
      throw SerializationError(fmt::format("the {} failed: {}", call, failure.text), failure.ran);
    case wire::FailureKind::EXPIRED:
      throw TimeoutError(fmt::format("the {} timed out in the peer's queue, and did not run", call));
    case wire::FailureKind::DEVICE:
      throw DeviceError(fmt::format("the {} failed: {}", call, failure.text), failure.ran);
    case wire::FailureKind::OVERLOADED:
      throw OverloadedError(fmt::format("the {} did not run: {}", call, failure.text));
    default:
      throw RemoteError(fmt::format("the {} threw {}: {}{}{}", call, failure.type_name, failure.text,
                                    failure.traceback.empty() ? "" : "\n\n", failure.traceback),
                        failure.type_name, failure.text, failure.traceback);
  }
}

}  // namespace rpc
}  // namespace tensorcall
