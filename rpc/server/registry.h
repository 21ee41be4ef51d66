// The functions that an agent serves. Thread-safe; looking one up takes no lock.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include <tensorcall/detail/handler.h>
#include <tensorcall/options.h>

#include "rpc/progress/strand.h"

namespace tensorcall::rpc {

struct Function {
  std::string name;
  std::uint64_t id = 0;
  // Counts the functions from 1.
  std::size_t index = 0;
  std::unique_ptr<detail::Handler> handler;
  ServeOptions options;
  // Its requests are urgent tasks. If it is serial, they follow earlier requests but take no turns.
  bool is_internal = false;
  RunTime run_time;
  // Used if the function is serial.
  Strand strand;
  Function* next = nullptr;
};

class Registry {
 public:
  // Throws UsageError if the name is taken.
  void add(std::string_view name, std::unique_ptr<detail::Handler> handler, const ServeOptions& options);

  // Acquire: pairs with the release in `add`, after which a function never changes.
  Function* find(std::uint64_t id) const noexcept {
    Function* function = buckets_[id % buckets_.size()].load(std::memory_order_acquire);
    while (function != nullptr && function->id != id) function = function->next;
    return function;
  }

  // A sentence for the caller of an unknown function. It leaves out those of the library.
  std::string describe() const;
  // Destroys the handlers, and with them what they captured. None may run any more.
  void drop_handlers();

 private:
  mutable std::mutex mutex_;
  std::vector<std::unique_ptr<Function>> functions_;
  std::array<std::atomic<Function*>, 256> buckets_{};
};

}  // namespace tensorcall::rpc
