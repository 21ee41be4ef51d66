// What `tensorcall top` and `tensorcall doctor` need of the library. Results are plain data, with the keys
// that docs/observing.md lists.
#pragma once

#include <memory>

#include <tensorcall/detail/export.h>
#include <tensorcall/options.h>
#include <tensorcall/value.h>

namespace tensorcall::detail {

// Looks at a running group without being a member of it. Calls must not overlap.
class TENSORCALL_API Observer {
 public:
  // Finds rank 0 by the options' address or file, with their token. Throws JoinError.
  explicit Observer(Options options, bool with_stacks = false);
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  ~Observer();

  // A dict for each member, with either its report or why none has come within `timeout`.
  Value look(Duration timeout);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

// Sets the options from HOST, HOST:PORT or PORT, as in MASTER_ADDR and MASTER_PORT, or from the path of a
// rendezvous file. Throws UsageError.
TENSORCALL_API void read_address(std::string_view address, Options& options);

// What an agent with these options would find on this machine: its address, its token and its GPUs.
TENSORCALL_API Value survey_machine(const Options& options);

}  // namespace tensorcall::detail
