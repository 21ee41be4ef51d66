#include "python/native/agent.h"

#include <future>

#include <fmt/core.h>

#include "agents/monitoring/stats_to_value.h"
#include "python/native/errors.h"
#include "python/native/log.h"
#include "python/native/memory/allocations.h"
#include "python/native/memory/streams.h"
#include "python/native/options.h"
#include "python/native/references.h"
#include "python/native/serve/handler.h"
#include "python/native/serve/stack_reader.h"
#include "python/native/serve/thread_modes.h"

namespace tensorcall::python {
namespace {

using namespace std::chrono_literals;

// Long enough for an agent without running handlers to have no threads left when `close` returns.
constexpr Duration kLeaveTimeout = 50ms;

nb::tuple to_tuple(const Member& member) {
  return nb::make_tuple(member.rank, to_message(member.name), member.incarnation);
}

}  // namespace

Agent::Agent(Options options, nb::object classes, nb::handle tensors, bool is_client)
    : classes_(std::move(classes)), receiver_{tensor_kind(tensors), classes_, options.limits.max_values} {
  const auto lines = std::make_shared<GilTaskQueue>();
  // Lines are rare, so `logging` is left to choose among them.
  options.log_level = LogLevel::debug;
  options.log = [lines](LogLevel level, std::string_view line) { log_line(*lines, level, line); };
  if (receiver_.kind == detail::kNumpy && !options.receive_cuda_on) options.receive_cuda_on = Device::cpu();
  const Unlocked unlocked;
  using Role = detail::Group::Role;
  const std::shared_ptr owner =
      detail::Group::make_owner(std::move(options), is_client ? Role::client : Role::member);
  owner_ = owner.get();
  group_ = {owner, &detail::Group::of(*owner)};
  group_->find_streams_with(&current_stream);
  group_->expect_copies_out();
  group_->engine().read_stacks_with(make_stack_reader());
  rpc::Scheduler& scheduler = group_->engine().scheduler();
  scheduler.expect_shared_lock();
  lines->run_on(scheduler);
  wakeups_->run_on(scheduler);
}

Agent::~Agent() {
  if (lineage_.forked()) {
    std::ignore = new (std::nothrow) auto(std::move(group_));
    return;
  }
  close();
  const Unlocked unlocked;
  group_.reset();
}

// In a forked child, the roster's lock may be held for good.
int Agent::world_size() const noexcept {
  if (lineage_.forked() || !options().elastic) return options().world_size;
  const Unlocked unlocked;
  return group_->world_size();
}

void Agent::serve(nb::handle function, nb::handle served, const ServeOptions& options) {
  const std::string_view name = to_name(function, "the function's name");
  auto handler = make_handler(served, options, {group().engine().scheduler(), receiver_, wakeups_});
  const Unlocked unlocked;
  group_->serve(name, std::move(handler), options);
}

void Agent::watch_members(nb::object callback) {
  auto tell = [held = std::make_shared<const Held>(std::move(callback))](const MemberChange& change) {
    call_back(*held, [&] {
      return nb::make_tuple(change.kind == MemberChange::Kind::joined, to_tuple(change.member));
    });
  };
  agents::Roster& roster = group().roster();
  const Unlocked unlocked;
  roster.watch(std::move(tell));
}

template <class Step>
void Agent::take_turn(std::string_view name, Step step) {
  if (group().engine().scheduler().owns_current_thread() || turn_holder_ == std::this_thread::get_id()) {
    throw UsageError(fmt::format("a handler or callback cannot call {}, which would wait for it", name));
  }
  const auto run = [&] {
    std::unique_lock turn(turn_, std::defer_lock);
    const auto lock_by = [&](core::Time until) {
      // As in EventQueue::take, a timed wait may not be given kNever.
      if (until != core::kNever) return turn.try_lock_until(until);
      turn.lock();
      return true;
    };
    if (!core::Interruption::wait(core::kNever, lock_by)) return;
    turn_holder_ = std::this_thread::get_id();
    const std::shared_ptr<void> reset(nullptr, [&](void*) { turn_holder_ = std::thread::id(); });
    try {
      step();
    } catch (const Error&) {
      if (closed_) throw UsageError(fmt::format("this agent was closed before {} could finish", name));
      throw;
    }
  };
  interruptibly(run, &closed_);
}

void Agent::join() {
  if (closed_) throw UsageError("an agent joins once: make a new one to join again");
  take_turn("join", [&] { group_->join(); });
}

void Agent::shutdown(Duration timeout, Duration orphan_timeout) {
  take_turn("shutdown", [&] { group_->shutdown(timeout, orphan_timeout); });
}

void Agent::flush_sends() const {
  if (!lineage_.forked()) interruptibly([&] { group_->flush_sends(); });
}

// A handler may be blocked for good, so another thread waits for those.
void Agent::close() {
  if (lineage_.forked()) return;
  closed_ = true;
  if (turn_holder_ == std::this_thread::get_id()) return;
  const Unlocked unlocked;
  const std::lock_guard turn(turn_);
  if (std::exchange(is_leaving_, true)) return;
  group_->disconnect();
  std::packaged_task<void(std::shared_ptr<detail::Group>)> leave([](const auto& group) { group->leave(); });
  const std::future<void> left = leave.get_future();
  try {
    std::thread(std::move(leave), group_).detach();
    left.wait_for(kLeaveTimeout);
  } catch (const std::system_error&) {
    group_->leave();
  }
}

nb::object Agent::allocate(const Shape& shape, DType dtype, Device device, nb::handle kind) const {
  Buffer memory;
  {
    const Unlocked unlocked;
    memory = register_allocation(group().allocate(detail::byte_size(shape, dtype), device));
  }
  return to_python(Tensor(std::move(memory), dtype, shape), {.kind = tensor_kind(kind)});
}

bool Agent::holds(const Reference& reference) const { return group_->holds(reference); }

Reference Agent::keep(nb::handle object) const {
  const Value value = kept(object, classes_);
  const Unlocked unlocked;
  return group().keep(value).as<Reference>();
}

nb::object Agent::local(const Reference& reference) const {
  Value value;
  try {
    interruptibly([&] { value = group().local(reference, options().call_timeout); });
  } catch (const RemoteError& error) {
    raise_rebuilt(error, receiver_);
  }
  return to_python(value, receiver_);
}

// A client asks its group about a peer that it does not know.
int Agent::rank_of(nb::handle peer) const {
  const Peer wanted = to_peer(peer);
  if (const std::optional<int> rank = group().find(wanted)) return *rank;
  const Unlocked unlocked;
  return group().rank_of(wanted);
}

std::string Agent::name_of(nb::handle peer) const { return group().name_of(rank_of(peer)); }

nb::object Agent::stats(nb::handle peer) const {
  const int rank = rank_of(peer);
  Value plain;
  interruptibly([&] { plain = agents::as_value(owner_->stats(rank)); });
  return to_python(plain, {});
}

nb::object Agent::all_stats() const {
  Value plain;
  interruptibly([&] { plain = agents::as_value(owner_->stats()); });
  return to_python(plain, {});
}

nb::list Agent::members() const {
  std::vector<Member> present;
  {
    const Unlocked unlocked;
    present = group().members();
  }
  nb::list members;
  for (const Member& member : present) members.append(to_tuple(member));
  return members;
}

Peer Agent::to_peer(nb::handle peer) {
  if (nb::isinstance<nb::str>(peer)) return to_name(peer, "the peer's name");
  if (const Reference* reference = reference_in(peer)) return *reference;
  if (PyIndex_Check(peer.ptr()) == 0 || PyBool_Check(peer.ptr())) {
    if (const Subject* subject = subject_in(peer)) return detail::Group::methods_of(subject->reference);
    throw UsageError(
        fmt::format("a peer is a rank or a name, or a reference or an actor, and not {}", shown(peer)));
  }
  const Py_ssize_t rank = PyNumber_AsSsize_t(peer.ptr(), nullptr);
  if (rank == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return rank;
}

}  // namespace tensorcall::python
