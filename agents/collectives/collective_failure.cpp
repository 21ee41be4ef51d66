#include "agents/collectives/collective_failure.h"

#include <algorithm>
#include <array>
#include <string_view>

#include <fmt/core.h>

#include "rpc/message/failure.h"

namespace tensorcall::agents {
namespace {

// A refusal travels as an exception with one of these type names, since only an exception's text arrives
// unchanged. They are in the order of the kinds.
constexpr std::array<std::string_view, 4> kTypeNames = {"timed_out", "mismatch", "interrupted", "lost"};

}  // namespace

CollectiveFailure CollectiveFailure::from(const std::exception& error) {
  if (dynamic_cast<const TimeoutError*>(&error) != nullptr) return {Kind::timed_out, error.what()};
  if (dynamic_cast<const UsageError*>(&error) != nullptr) return {Kind::mismatch, error.what()};
  if (dynamic_cast<const CancelledError*>(&error) != nullptr) return {Kind::interrupted, error.what()};
  return {Kind::lost, error.what()};
}

CollectiveFailure CollectiveFailure::from_refusal(const RemoteError& error) {
  const auto* const name = std::ranges::find(kTypeNames, error.type_name());
  if (name == kTypeNames.end()) return {Kind::lost, error.what()};
  return {static_cast<Kind>(name - kTypeNames.begin()), error.text()};
}

CollectiveFailure CollectiveFailure::mismatch(int rank, const std::string& what, int other_rank,
                                              const std::string& other_what) {
  return {Kind::mismatch,
          fmt::format("rank {} is in a {}, and rank {} in a {}", rank, what, other_rank, other_what)};
}

std::exception_ptr CollectiveFailure::as_refusal() const {
  return std::make_exception_ptr(
      rpc::Failure{.text = text, .type_name = std::string(kTypeNames.at(static_cast<std::size_t>(kind)))});
}

void CollectiveFailure::raise() const {
  if (kind == Kind::timed_out) throw TimeoutError(text);
  if (kind == Kind::mismatch) throw UsageError(text);
  if (kind == Kind::interrupted) throw CancelledError(text);
  throw PeerLostError(text);
}

}  // namespace tensorcall::agents
