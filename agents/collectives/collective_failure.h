// Why a collective has failed, in the form in which one rank passes that on to another, so that both throw
// the same error.
#pragma once

#include <cstdint>
#include <exception>
#include <string>

#include <tensorcall/error.h>

namespace tensorcall::agents {

struct CollectiveFailure {
  enum class Kind : std::uint8_t { timed_out, mismatch, interrupted, lost };

  static CollectiveFailure from(const std::exception& error);
  // What `as_refusal` has become on the rank that asked.
  static CollectiveFailure from_refusal(const RemoteError& error);
  static CollectiveFailure mismatch(int rank, const std::string& what, int other_rank,
                                    const std::string& other_what);

  // For a Responder.
  std::exception_ptr as_refusal() const;
  [[noreturn]] void raise() const;

  Kind kind;
  std::string text;
};

}  // namespace tensorcall::agents
