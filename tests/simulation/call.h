// One call of the workload: what it is meant to do, and what has become of it. Its handler finds it by its
// id.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <tensorcall/options.h>

#include "tests/simulation/kernel.h"

namespace tensorcall::simulation {

enum class Style : std::uint8_t { blocking, async, send, remote, keep, stream };
inline constexpr auto kStyleNames =
    std::to_array<std::string_view>({"call", "async", "send", "remote", "keep", "stream"});

// The serial functions come first, in the order in which they may wait for each other.
enum class Function : std::uint8_t {
  serial0,
  serial1,
  plain,
  deferred,
  future,
  coroutine,
  fetch,
  create,
  method,
  future_method
};
inline constexpr auto kFunctionNames =
    std::to_array<std::string_view>({"serial0", "serial1", "plain", "deferred", "future", "coroutine",
                                     "fetch", "create", "method", "future_method"});
constexpr bool is_serial(Function function) { return function < Function::plain; }
constexpr bool is_method(Function function) { return function >= Function::method; }

struct Call {
  int id = 0;
  int caller = 0;
  int target = 0;
  Style style = Style::blocking;
  Function function = Function::plain;
  // It goes to the batched function that takes the same turns.
  bool is_batched = false;
  CallOptions options;
  // The calls that made the reference on which it runs, and those that it passes on.
  const Call* subject = nullptr;
  std::vector<const Call*> passed;

  // The call whose handler makes it.
  const Call* parent = nullptr;
  int depth = 0;
  // The last of the serial functions that it or its ancestors are calls of.
  std::optional<Function> last_serial;
  // The id of the call that made the newest of the actors on which it or its ancestors run.
  int last_actor = -1;

  int request_bytes = 0;
  int reply_bytes = 0;
  // Of a stream. Each has the reply.
  int items = 0;
  Duration work{};
  bool throws = false;
  bool may_nest = false;

  // The ledger fills in the rest.
  int process = 0;
  Time start{};
  Time deadline = kNever;
  // If it or a call whose deadline it inherits has a short timeout, it may time out from then on.
  Time may_time_out_at = kNever;
  // How many calls had been made when the method that makes this one returned.
  int accepted_before = INT32_MAX;
  // The first call of a method among those that wait for it through blocking calls, itself included.
  const Call* chain = nullptr;
  // The moments at which it or its handler began or ended, and the work of both.
  std::vector<Span> activity;
  int runs = 0;
  int running = 0;
  // For each run that throws, the id of the call that it throws for. In a batch, that may be another.
  std::vector<int> errors;
  bool is_cancelled = false;
  bool has_ended = false;
  bool may_run = true;
};

std::string describe(const Call& call);
// Ends the run, since a check of that kind has found `what` wrong with the call.
[[noreturn]] void fail(const std::string& kind, const Call& call, const std::string& what);

inline bool has_result(const Call& call) { return call.style <= Style::async || call.style == Style::stream; }

inline bool takes_objects_turn(const Call& call) {
  return call.subject != nullptr &&
         (is_serial(call.function) || is_method(call.function) || call.function == Function::fetch);
}

// Whether `call` may enter an actor while a method of that waits for `blocking`. The method then goes on only
// once both have ended.
inline bool borrows_turn_during(const Call& call, const Call& blocking) {
  const Call* const method = blocking.parent;
  return blocking.style == Style::blocking && method != nullptr && is_method(method->function) &&
         &call != method && call.subject == method->subject && call.chain == method->chain;
}

}  // namespace tensorcall::simulation
