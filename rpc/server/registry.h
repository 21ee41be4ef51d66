// The functions that an agent serves. Thread-safe; looking one up takes no lock.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include <tensorcall/detail/handler.h>
#include <tensorcall/options.h>

#include "rpc/flow/call_order.h"
#include "rpc/progress/run_time.h"
#include "rpc/progress/turns.h"
#include "rpc/server/batcher.h"

namespace tensorcall::rpc {

// One handler of a function: that for the objects of one class, or that for anything else.
struct Overload {
  std::unique_ptr<detail::Handler> handler;
  std::uint64_t class_id = 0;
  std::optional<Mode> mode;
  // It takes its function's turn.
  bool is_serial = false;
  // It was served alone, and not with its class.
  bool is_plain = true;
  std::atomic<bool> takes_objects_turn{false};
  // Null unless it is batched.
  std::unique_ptr<Batcher> batcher;
  RunTime run_time;
  Overload* next = nullptr;
};

// All that is served by one name. Handlers may be added at any time, and none is taken away.
struct Function {
  // The handler for a call through a reference to that value, or null. Through an actor's handle, only a
  // method will do.
  Overload* find(const Value& subject, bool is_for_method) const noexcept;
  CallOrder order() const noexcept {
    const Turn* own = turn;
    return {own != nullptr ? own->id : 0, is_by_object};
  }

  std::string name;
  std::uint64_t id = 0;
  // Counts the functions from 1.
  std::size_t index = 0;
  // Its requests are urgent tasks. If it is serial, they follow earlier requests but take no turns.
  bool is_internal = false;
  std::atomic<Overload*> overloads{nullptr};
  // The handler for a call through no reference, or null.
  std::atomic<Overload*> direct{nullptr};
  // Null unless a handler is serial.
  std::atomic<Turn*> turn{nullptr};
  // Whether a handler takes its object's turn.
  std::atomic<bool> is_by_object{false};
  Function* next = nullptr;
};

class Registry {
 public:
  // Throws UsageError if the name is taken, for that class.
  void add(std::string_view name, std::unique_ptr<detail::Handler> handler, const ServeOptions& options);

  // Acquire: pairs with the release in `add`.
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
  Turn& turn_for(const Function& function, const ServeOptions& options);
  void add_overload(Function& function, std::unique_ptr<detail::Handler> handler,
                    const ServeOptions& options);

  mutable std::mutex mutex_;
  std::vector<std::unique_ptr<Overload>> overloads_;
  std::map<std::uint64_t, Turn> turns_;
  std::vector<std::unique_ptr<Function>> functions_;
  std::array<std::atomic<Function*>, 256> buckets_{};
};

}  // namespace tensorcall::rpc
