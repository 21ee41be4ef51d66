// The caller's own tensors that a call's result goes into. A connection that sees the reply's head before its
// buffers reads those straight into place, and `store` copies whatever has arrived elsewhere.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <tensorcall/transport.h>
#include <tensorcall/value.h>

namespace tensorcall::rpc {

class Link;

// Throws UsageError unless it is as CallOptions::into asks.
void check_destination(const Value& targets);

// The intake of a link, which places replies in their calls' destinations. Its `place` needs the link's lock.
Intake intake_of(Link& link);

// Thread-safe.
class Destination {
 public:
  explicit Destination(Value targets) noexcept : targets_(std::move(targets)) {}

  // Intake::place, for the reply. It lends nothing unless the whole result fits.
  std::vector<Buffer> place(std::span<const std::byte> head, std::span<const std::uint64_t> sizes,
                            const Limits& limits) const;
  // The call has ended. Returns once no connection writes to the targets any more.
  void on_end() noexcept { for_connection_->take_back(); }
  // The caller goes on before that. Nothing writes to the targets afterwards, unless the call was
  // asynchronous and keeps all of them alive.
  void abandon(bool was_blocking) noexcept;

  // These two throw CancelledError if that has taken the targets back. `call` describes the call.
  void require_not_abandoned(const std::string& call) const;
  // Returns the result with the targets in the place of its tensors. Throws SerializationError if it does not
  // fit them.
  Value store(const Value& result, const std::string& call) const;

 private:
  const Value targets_;
  // Neither keeps the targets alive, so a connection can drop its buffers without running a user's deleter.
  const detail::Ref<LentMemory> for_connection_ = detail::make_ref<LentMemory>();
  const detail::Ref<LentMemory> for_copies_ = detail::make_ref<LentMemory>();
};

}  // namespace tensorcall::rpc
