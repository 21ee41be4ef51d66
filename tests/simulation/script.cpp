#include "tests/simulation/script.h"

#include <algorithm>

namespace tensorcall::simulation {
namespace {

using kernel::random;

constexpr int kDeepestNesting = 3;
constexpr std::size_t kMostReferences = 4;

int draw_size() { return random().pick({8, 8, 300, 3000, 20'000, 70'000}); }

}  // namespace

Script::Script(Process& process, const Call& served, const std::vector<Reference>& references)
    : process_(process), served_(&served), last_serial_(served.last_serial), last_actor_(served.last_actor) {
  for (std::size_t i = 0; i < references.size(); ++i) held_.push_back({references[i], served.passed.at(i)});
}

void Script::run(int steps) {
  for (int i = 0; i < steps; ++i) step();
  for (auto& [call, future] : std::exchange(kept_, {}))
    finish(ledger(), *call, ledger().begin_wait(true), future);
}

void Script::step() {
  if (may_leave_call_behind() && random().one_in(4)) return leave_call_behind();
  // The calls that can come back to an actor need a chain of blocking calls.
  if (served_ != nullptr && served_->chain != nullptr && random().one_in(2))
    return call_blocking(draw(Style::blocking));
  const int choice = random().below(10);
  if (has(Feature::actors) && served_ == nullptr && (held_.empty() ? choice < 5 : choice == 8)) {
    create();
  } else if (choice < 4 && may_go_async()) {
    call_async();
  } else if (choice == 4 && may_go_async() && has(Feature::sends)) {
    call_without_result(Style::send);
  } else if ((choice == 5 || choice == 6) && may_go_async() && has(Feature::references)) {
    make_room();
    random().one_in(5) ? keep() : call_without_result(Style::remote);
  } else if (choice == 7 && may_go_async() && has(Feature::streams)) {
    take_stream();
  } else {
    call_blocking(draw(Style::blocking));
  }
}

bool Script::may_leave_call_behind() const {
  return has(Feature::deadlines) && served_ != nullptr && is_method(served_->function) &&
         served_->depth + 1 < kDeepestNesting &&
         std::ranges::count(held_, served_->subject, &Held::maker) != 0;
}

bool Script::may_go_async() const { return !last_serial_ || has(Feature::async_callbacks); }

int Script::draw_target() const {
  // Calls back to the caller are the ones that close circles.
  if (served_ != nullptr && random().one_in(2)) return served_->caller;
  if (!has(Feature::elastic)) return random().below(process_.world.scenario.ranks);
  const std::vector<Member> members = process_.agent->members();
  return members.empty() ? process_.rank : members[random().below(members.size())].rank;
}

Function Script::draw_function(bool is_leaf) const {
  using enum Function;
  const Function function = random().pick({serial0, serial0, serial1, plain, deferred, future, coroutine});
  if (is_serial(function)) return has(Feature::serial) && last_serial_ < function ? function : plain;
  return function >= future && (is_leaf || !may_go_async()) ? plain : function;
}

CallOptions Script::draw_options() const {
  CallOptions options;
  if (has(Feature::deadlines) && random().one_in(5))
    options.timeout = 1us + random().up_to(random().pick<Duration>({200us, 5ms, 50ms}));
  if (random().one_in(20)) options.timeout = kNoTimeout;
  if (has(Feature::retries) && random().one_in(5))
    options.retry = Retry{.attempts = 3, .backoff = 2ms, .idempotent = random().one_in(2)};
  return options;
}

bool Script::may_use(const Call& maker, Function function) const {
  if (is_method(function)) return !last_serial_ && maker.id > last_actor_;
  // A fetch waits for whichever serial function runs on the value.
  if (function == Function::fetch) return !last_serial_;
  if (is_serial(function) && !has(Feature::serial_references)) return false;
  if (is_serial(function) && has(Feature::serial_callbacks) && ledger().could_invert_turns(maker, function))
    return false;
  if (!is_serial(maker.function)) return true;
  return last_serial_ < maker.function && (!is_serial(function) || function <= maker.function);
}

// If a call of the chain has ended early, the actor may have gone on to another chain, and the call then
// waits for it like any other. So it must hold no later turn.
bool Script::may_come_back_to(const Call& actor) const {
  const bool holds_later_turn = last_serial_ || last_actor_ != actor.id;
  if (holds_later_turn && !process_.world.scenario.keeps_callers_waiting()) return false;
  for (const Call* call = served_; call != nullptr; call = call->parent) {
    if (call->subject == &actor && is_method(call->function)) return true;
    if (call->style != Style::blocking) break;
  }
  return false;
}

Call& Script::draw(Style style, std::optional<Function> function) {
  const int depth = served_ != nullptr ? served_->depth + 1 : 0;
  const bool makes_value = style == Style::remote || style == Style::keep;
  const bool is_leaf = depth >= kDeepestNesting || makes_value;
  Call call{.caller = process_.rank,
            .target = draw_target(),
            .style = style,
            .function = function ? *function : draw_function(is_leaf),
            .options = draw_options(),
            .parent = served_,
            .depth = depth,
            .request_bytes = draw_size(),
            .reply_bytes = draw_size(),
            .work = random().one_in(2) ? random().up_to(process_.world.scenario.longest_work) : Duration(),
            .throws = random().one_in(20),
            .may_nest = !is_leaf};
  if (!makes_value) draw_subject(call);
  if (style == Style::stream) {
    call.items = random().pick({1, 3, 40});
    if (!is_serial(call.function))
      call.function = is_method(call.function) ? Function::method : Function::plain;
  }
  if (is_serial(call.function) && (call.subject != nullptr || !has(Feature::serial_callbacks)))
    call.may_nest = false;
  for (const Held& held : held_) {
    if (!random().one_in(3)) call.passed.push_back(held.maker);
  }
  if (call.function == Function::future_method && is_leaf) call.function = Function::method;
  const bool has_batched_form = call.function <= Function::plain || call.function == Function::method;
  if (has(Feature::batching) && has_batched_form && style != Style::stream && random().one_in(4)) {
    call.is_batched = true;
    call.may_nest = false;
    call.passed.clear();
    call.reply_bytes = call.request_bytes = random().pick({8, 8, 3000, 70'000});
  }
  call.last_actor = is_method(call.function) ? std::max(call.subject->id, last_actor_) : last_actor_;
  call.last_serial = is_serial(call.function) ? call.function : last_serial_;
  if (style == Style::keep)
    call = {.caller = call.caller, .target = call.caller, .style = style, .reply_bytes = 8};
  return ledger().add(std::move(call));
}

// A call that may share a batch with that one.
Call& Script::draw_like(const Call& batched) {
  const int bytes = random().one_in(5) ? 8 : batched.request_bytes;
  return ledger().add({.caller = batched.caller,
                       .target = batched.target,
                       .style = Style::async,
                       .function = batched.function,
                       .is_batched = true,
                       .options = draw_options(),
                       .subject = batched.subject,
                       .parent = served_,
                       .request_bytes = bytes,
                       .reply_bytes = bytes,
                       .work = batched.work,
                       .throws = random().one_in(20)});
}

void Script::draw_subject(Call& call) const {
  const auto run_on = [&](const Call& maker, Function function) {
    call.subject = &maker;
    call.target = maker.target;
    call.function = function;
  };
  const Function method = may_go_async() && random().one_in(4) ? Function::future_method : Function::method;
  for (const Held& held : held_) {
    if (call.style == Style::blocking && may_come_back_to(*held.maker) && random().one_in(2))
      return run_on(*held.maker, method);
  }
  if (held_.empty() || random().one_in(2)) return;
  // The newest is the likeliest to have no value yet, and a method is often the one that made its value.
  const Call& maker = *(random().one_in(2) ? held_.back() : held_[random().below(held_.size())]).maker;
  if (is_serial(maker.function) && last_serial_ < maker.function && random().one_in(2))
    call.function = maker.function;
  Function function = call.style <= Style::async && random().one_in(3) ? Function::fetch : call.function;
  if (maker.function == Function::create) function = method;
  if (may_use(maker, function)) run_on(maker, function);
}

Reference Script::reference_of(const Call* maker) const {
  return std::ranges::find(held_, maker, &Held::maker)->reference;
}

// Every function takes a value first, so that the same one can run on a reference or without. Calls share a
// batch only if their ids are equal, so a batched function reads those from the payloads.
template <class Make>
void Script::make(Call& call, Make how) {
  std::vector<Reference> passed(call.passed.size());
  std::ranges::transform(call.passed, passed.begin(), [&](const Call* maker) { return reference_of(maker); });
  const Caller caller = process_.agent->with_options(call.options);
  const std::string name =
      std::string(kFunctionNames[static_cast<int>(call.function)]) + (call.is_batched ? "_batch" : "");
  const int id = call.is_batched ? 0 : call.id;
  const Tensor request = payload(call.id, call.request_bytes);
  const Ledger::Wait wait = ledger().begin_wait(call.style == Style::blocking);
  try {
    if (call.subject != nullptr) {
      const Actor<> subject(reference_of(call.subject));
      how(caller, is_method(call.function) ? Peer(subject) : Peer(subject.reference()), name, id, request,
          passed);
    } else {
      how(caller, Peer(call.target), name, Value(), id, request, passed);
    }
  } catch (const std::exception& error) {
    ledger().on_error(call, wait, error);
  }
  ledger().on_accepted(call);
}

void Script::call_blocking(Call& call) {
  const Ledger::Wait wait = ledger().begin_wait(true);
  make(call, [&](const Caller& caller, const auto&... arguments) {
    const auto [result, references, maker] = call.function == Function::fetch
                                                 ? caller.fetch<Reply>(reference_of(call.subject))
                                                 : caller.call<Reply>(arguments...);
    ledger().on_result(call, wait, result);
    for (const Reference& reference : references) held_.push_back({reference, &ledger().find(maker)});
  });
}

// The first call times out while its handler goes on. If that comes back to this actor while the method
// works, it has to wait until the second call lends the turn again.
void Script::leave_call_behind() {
  call_blocking(ledger().add({.caller = process_.rank,
                              .target = draw_target(),
                              .options = {.timeout = 1us + random().up_to(200us)},
                              .passed = {served_->subject},
                              .parent = served_,
                              .depth = served_->depth + 1,
                              .last_serial = last_serial_,
                              .last_actor = last_actor_,
                              .request_bytes = 8,
                              .reply_bytes = 8,
                              .work = random().up_to(1ms),
                              .may_nest = true}));
  ledger().work_for({&ledger().find(served_->id)}, random().up_to(5ms));
  call_blocking(draw(Style::blocking));
}

Reply Script::reply() const {
  const Tensor result = payload(served_->id, served_->reply_bytes);
  if (held_.empty()) return {result, {}, 0};
  return {result, {held_.back().reference}, held_.back().maker->id};
}

Script::Started Script::start_async() { return start(draw(Style::async)); }

Script::Started Script::start(Call& call) {
  Future<Reply> future;
  make(call, [&](const Caller& caller, const auto&... arguments) {
    future = call.function == Function::fetch ? caller.fetch_async<Reply>(reference_of(call.subject))
                                              : caller.call_async<Reply>(arguments...);
  });
  return {&call, std::move(future)};
}

// A batch needs several calls at once.
void Script::call_async() {
  Call& first = draw(Style::async);
  follow(start(first));
  for (int more = first.is_batched ? random().below(4) : 0; more > 0; --more) {
    if (first.subject == nullptr || may_use(*first.subject, first.function)) follow(start(draw_like(first)));
  }
}

void Script::follow(Started started) {
  auto& [call, future] = started;
  if (!future.valid()) return;
  if (has(Feature::cancellation) && random().one_in(5)) {
    future.wait(random().up_to(random().pick<Duration>({0us, 100us, 5ms})));
    call->is_cancelled = future.cancel();
  }
  if (random().one_in(2)) return kept_.push_back({call, std::move(future)});
  future.then([&ledger = ledger(), call = call, wait = ledger().begin_wait(false)](Future<Reply> done) {
    finish(ledger, *call, wait, done);
  });
}

// It may stop early, and may leave the stream waiting meanwhile.
void Script::take_stream() {
  Call& call = draw(Style::stream);
  const int wanted = has(Feature::cancellation) && random().one_in(3) ? 1 + random().below(call.items) : -1;
  const Ledger::Wait wait = ledger().begin_wait(false);
  make(call, [&](const Caller& caller, Peer to, std::string_view name, const auto&... arguments) {
    auto stream = caller.stream<std::pair<int, Reply>>(to, std::string(name) + "_items", arguments...);
    ledger().on_accepted(call);
    int taken = 0;
    Tensor last;
    for (const auto& [number, reply] : stream) {
      last = std::get<Tensor>(reply);
      if (number != taken++ || !is_payload(last, call.id, call.reply_bytes))
        fail("wrong result", call, "has an item out of place");
      if (taken == wanted) break;
      if (random().one_in(10)) ledger().work_for({&call}, random().up_to(1ms));
    }
    if (wanted == -1 && taken != call.items) fail("wrong result", call, "ends early");
    ledger().on_result(call, wait, last);
  });
}

void Script::call_without_result(Style style) {
  Call& call = draw(style);
  make(call, [&](const Caller& caller, const auto&... arguments) {
    style == Style::send ? caller.send(arguments...) : held_.push_back({caller.remote(arguments...), &call});
  });
}

void Script::create() {
  make_room();
  Call& call = draw(Style::remote, Function::create);
  make(call, [&](const Caller& caller, const auto&... arguments) {
    held_.push_back({caller.create(arguments...).reference(), &call});
  });
}

void Script::make_room() {
  if (held_.size() >= kMostReferences) held_.erase(held_.begin() + random().below(held_.size()));
}

void Script::keep() {
  const Call& call = draw(Style::keep);
  held_.push_back({process_.agent->keep(Reply(payload(call.id, call.reply_bytes), {}, 0)), &call});
}

void Script::finish(Ledger& ledger, Call& call, const Ledger::Wait& wait, Future<Reply>& future) {
  try {
    ledger.on_result(call, wait, std::get<Tensor>(future.get()));
  } catch (const std::exception& error) {
    ledger.on_error(call, wait, error);
  }
}

}  // namespace tensorcall::simulation
