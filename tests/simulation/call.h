// One call of the workload: what it is meant to do, and what has become of it. Its handler finds it by its
// id.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include <tensorcall/options.h>

#include "tests/simulation/kernel.h"

namespace tensorcall::simulation {

enum class Style : std::uint8_t { blocking, async, send, remote, keep, stream };
inline constexpr auto kStyleNames =
    std::to_array<std::string_view>({"call", "async", "send", "remote", "keep", "stream"});

// The serial functions come first, in the order in which they may wait for each other.
enum class Function : std::uint8_t { serial0, serial1, plain, deferred, future, coroutine, fetch };
inline constexpr auto kFunctionNames = std::to_array<std::string_view>(
    {"serial0", "serial1", "plain", "deferred", "future", "coroutine", "fetch"});
constexpr bool is_serial(Function function) { return function < Function::plain; }

struct Call {
  int id = 0;
  int caller = 0;
  int target = 0;
  Style style = Style::blocking;
  Function function = Function::plain;
  CallOptions options;
  // The calls that made the reference on which it runs, and those that it passes on.
  const Call* subject = nullptr;
  std::vector<const Call*> passed;

  // The call whose handler makes it.
  const Call* parent = nullptr;
  int depth = 0;
  // The last of the serial functions that it or its ancestors are calls of.
  std::optional<Function> last_serial;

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
  int runs = 0;
  bool is_cancelled = false;
  bool has_ended = false;
  bool may_run = true;
};

}  // namespace tensorcall::simulation
