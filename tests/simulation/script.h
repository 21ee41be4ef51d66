// The random program of one client thread or one handler. It makes only calls that the manual allows, so that
// it has no deadlock of its own making: a method waits only for newer actors and for serial functions, a
// serial function waits only for later ones, and the calls that make a value or hold one's lock wait for
// nothing. The exception is a blocking call that comes back to an actor.
#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "tests/simulation/world.h"

namespace tensorcall::simulation {

// Every function returns a payload. It may add a reference, with the id of the call that made that.
using Reply = std::tuple<Tensor, std::vector<Reference>, int>;

class Script {
 public:
  // A call under way. Its future is empty if it could not start.
  struct Started {
    Call* call;
    Future<Reply> future;
  };

  explicit Script(Process& process) : process_(process) {}
  // For the handler of `served`, which was given those references.
  Script(Process& process, const Call& served, const std::vector<Reference>& references);

  // Takes that many random steps, and waits for the futures that it has kept.
  void run(int steps);
  Started start_async();
  Reply reply() const;

  // Waits for the result, and has the ledger check it.
  static void finish(Ledger& ledger, Call& call, const Ledger::Wait& wait, Future<Reply>& future);

 private:
  struct Held {
    Reference reference;
    const Call* maker;
  };

  void step();
  void call_blocking(Call& call);
  void leave_call_behind();
  void call_async();
  Started start(Call& call);
  void follow(Started started);
  void take_stream();
  void call_without_result(Style style);
  void keep();
  void create();
  void make_room();

  Call& draw(Style style, std::optional<Function> function = std::nullopt);
  Call& draw_like(const Call& batched);
  void draw_subject(Call& call) const;
  int draw_target() const;
  Function draw_function(bool is_leaf) const;
  CallOptions draw_options() const;
  bool may_use(const Call& maker, Function function) const;
  bool may_come_back_to(const Call& actor) const;
  bool may_leave_call_behind() const;
  bool may_go_async() const;
  Reference reference_of(const Call* maker) const;
  template <class Make>
  void make(Call& call, Make how);

  bool has(Feature feature) const { return process_.world.scenario.has(feature); }
  Ledger& ledger() const { return process_.world.ledger; }

  Process& process_;
  const Call* served_ = nullptr;
  std::optional<Function> last_serial_;
  int last_actor_ = -1;
  std::vector<Held> held_;
  std::vector<Started> kept_;
};

}  // namespace tensorcall::simulation
