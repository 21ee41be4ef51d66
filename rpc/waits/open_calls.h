// A snapshot of an engine's open calls, and of what each waits for. It is gathered one link after the other,
// so it may mix moments. A call's key is the same at both ends of its connection.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "rpc/waits/marks.h"

namespace tensorcall::rpc {

class Answer;
struct Call;
class Engine;
class Link;
class Turn;

// It leaves out the library's internal calls, and the middle of a long queue.
class OpenCalls {
 public:
  enum class State : std::uint8_t {
    queued,
    // Behind earlier calls of its sender, which need the same turn.
    in_line,
    turn,
    reference,
    batch,
    running,
    collective,
    // Its handler has returned, and a coroutine, a future or a Responder is to answer.
    deferred,
    // A generator whose consumer is slow.
    consumer
  };

  // Only one that something waits for.
  struct Made {
    std::shared_ptr<Link> link;
    // Both are 0 while it is in the backlog, in which it has a sequence number.
    std::uint64_t id = 0;
    std::uint64_t key = 0;
    std::uint64_t sequence = 0;
    std::string function;
    core::Time start;
    ThreadId thread = 0;
    std::uint64_t handler = 0;
    // That handler surely waits for it. Otherwise it may only have given it a continuation.
    bool is_awaited = false;
  };

  struct Served {
    std::uint64_t key = 0;
    std::string function;
    int caller = 0;
    State state = State::queued;
    // When its handler started, or else when it arrived.
    core::Time since;
    // Each is 0 unless the handler runs on that thread, or is a coroutine of that thread's event loop.
    ThreadId thread = 0;
    ThreadId loop = 0;
    // What it waits for: the keys of other served calls, and indices into `made`.
    std::vector<std::uint64_t> blockers;
    std::vector<std::size_t> calls;

    // These are for finding the blockers. The references are hashes.
    const Turn* wanted_turn = nullptr;
    std::array<const Turn*, 2> held_turns{};
    std::uint64_t wanted_reference = 0;
    std::uint64_t made_reference = 0;
  };

  // Takes each link's lock in turn.
  explicit OpenCalls(Engine& engine);

  // Null if there is none.
  const Served* find(std::uint64_t key) const;

  // These are for a link, under its lock.
  void add_made(std::vector<Call*> calls);
  void add_served(std::vector<Answer*> answers);

  // The oldest of each link come first.
  std::vector<Made> made;
  std::vector<Served> served;
  bool has_all_handlers = true;
  // How many handlers and continuations run, if no more may, and otherwise 0.
  int exhausted_places = 0;

 private:
  void find_blockers();
  void find_nested_calls();

  std::unordered_map<std::uint64_t, std::size_t> by_key_;
};

}  // namespace tensorcall::rpc
