#include "rpc/client/destination.h"

#include <algorithm>
#include <cstring>

#include <fmt/core.h>

#include <tensorcall/convert.h>
#include <tensorcall/detail/value_access.h>

#include "core/os/system.h"
#include "core/values/own_views.h"
#include "core/values/strided.h"
#include "core/values/target_matching.h"
#include "rpc/engine.h"
#include "serde/codec.h"

namespace tensorcall::rpc {
namespace {

// A head is decoded under its link's lock. This one describes some ten thousand tensors.
constexpr std::size_t kLongestPlacedHead = std::size_t{1} << 20;

// The storage of a buffer whose bytes have not arrived.
struct StandIn final : detail::Storage {
  explicit StandIn(std::size_t index) noexcept : index(index) {}

  const std::size_t index;
};

// The stand-ins lie in `blank`, since a malformed pickle can make the decoder read a buffer.
Value decode_head(Frame frame, std::span<const std::uint64_t> sizes, const core::Mapping& blank,
                  const Limits& limits) {
  for (std::size_t i = 0; i != sizes.size(); ++i)
    frame.parts.push_back({Buffer(blank.data(), sizes[i], detail::make_ref<StandIn>(i))});
  detail::Values values;
  serde::decode_head(serde::read_preamble(frame), frame, limits, values);
  return values.empty() ? Value() : std::move(values[0]);
}

void copy_to_target(const core::TargetMatch& match) {
  if (match.has_same_layout()) {
    const Buffer& to = match.target_body().buffer;
    if (const std::byte* from = match.source_body().buffer.data(); from != to.data())
      std::memmove(to.data(), from, to.size());
    return;
  }
  Tensor source = match.source->as<Tensor>();
  if (!source.is_contiguous()) source = source.clone();
  const core::Runs runs(match.target_body());
  const auto* next = static_cast<const std::byte*>(source.data());
  runs.for_each([&](const std::byte* run) {
    std::memmove(const_cast<std::byte*>(run), std::exchange(next, next + runs.run_bytes()), runs.run_bytes());
  });
}

[[noreturn]] void throw_abandoned(const std::string& call) {
  throw CancelledError(
      fmt::format("the {} has no result: its future was dropped, which took back the views in `into`", call),
      true);
}

}  // namespace

void check_destination(const Value& targets) {
  using Kind = Value::Kind;
  if (targets.kind() == Kind::list || targets.kind() == Kind::tuple) {
    for (const Value& item : targets.items()) check_destination(item);
  } else if (targets.kind() == Kind::dict || targets.kind() == Kind::ordered_dict) {
    for (const auto& [key, item] : targets.entries()) check_destination(item);
  } else if (targets.kind() == Kind::tensor) {
    if (const char* flaw = core::why_no_target(detail::ValueAccess::tensor(targets)))
      throw UsageError(fmt::format("`into` takes writable, dense tensors on the CPU, but one {}", flaw));
  } else if (!targets.is_none()) {
    throw UsageError(fmt::format("`into` takes tensors, lists, tuples, dicts and None, but it has a {}",
                                 to_string(targets.kind())));
  }
}

Intake intake_of(Link& link) {
  if (link.is_for_control()) return link.engine().control_intake();
  Intake intake = link.engine().intake();
  intake.place = [&link](std::span<const std::byte> head, std::span<const std::uint64_t> sizes) {
    serde::Preamble preamble;
    if (head.size() >= sizeof preamble) std::memcpy(&preamble, head.data(), sizeof preamble);
    const bool is_reply = preamble.version == serde::kWireVersion && preamble.kind == serde::Kind::reply;
    const Call* call =
        is_reply && preamble.mode == Mode::pickle ? link.outgoing().in_flight().find(preamble.id) : nullptr;
    return call != nullptr && call->destination
               ? call->destination->place(head, sizes, link.engine().intake().limits)
               : std::vector<Buffer>();
  };
  return intake;
}

std::vector<Buffer> Destination::place(std::span<const std::byte> head, std::span<const std::uint64_t> sizes,
                                       const Limits& limits) const try {
  if (sizes.empty() || head.size() > kLongestPlacedHead || for_connection_->is_taken_back()) return {};
  const core::Mapping blank = core::Mapping::anonymous(std::ranges::max(sizes), false);
  Frame frame;
  frame.head.append(head);
  const Value result = decode_head(std::move(frame), sizes, blank, limits);
  std::vector<Buffer> lent(sizes.size());
  for (const core::TargetMatch& match : core::match_targets(targets_, result).matches) {
    const auto* stand_in = dynamic_cast<const StandIn*>(match.source_body().buffer.storage());
    // If the result has the buffer anywhere else, that part of it would share the target's memory.
    if (stand_in == nullptr || stand_in->use_count() != match.sole_uses) continue;
    const Buffer& memory = match.target_body().buffer;
    if (!match.overlaps && match.has_same_layout() && memory.size() == sizes[stand_in->index])
      lent[stand_in->index] = Buffer(memory.data(), memory.size(), for_connection_);
  }
  return lent;
} catch (const std::exception&) {
  // The reply arrives in the usual way, and whoever takes it learns what is wrong with it.
  return {};
}

void Destination::abandon(bool was_blocking) noexcept {
  if (!was_blocking && !core::has_views(targets_)) return;
  for_copies_->take_back();
  for_connection_->take_back();
}

void Destination::require_not_abandoned(const std::string& call) const {
  if (for_copies_->is_taken_back()) throw_abandoned(call);
}

Value Destination::store(const Value& result, const std::string& call) const try {
  core::MatchedTargets matched = core::match_targets(targets_, result);
  const bool is_stored = for_copies_->unless_taken_back([&] {
    for (const core::TargetMatch& match : matched.matches) copy_to_target(match);
    for (const core::TargetMatch& match : matched.matches) {
      if (match.overlaps && *match.target != Value(match.source->as<Tensor>()))
        throw SerializationError(
            "two of its tensors share memory, and the result has different values for them");
    }
  });
  if (!is_stored) throw_abandoned(call);
  return std::move(matched.result);
} catch (const SerializationError& error) {
  throw SerializationError(
      fmt::format("the {} ran, but its result does not fit `into`: {}", call, error.what()), true);
}

}  // namespace tensorcall::rpc
