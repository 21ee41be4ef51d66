#include "agents/collectives.h"

#include <fmt/format.h>

#include "core/os/interruption.h"
#include "rpc/message/failure.h"
#include "serde/preamble.h"

namespace tensorcall::agents {
namespace {

constexpr std::string_view kAsk = "tensorcall:internal/collective";
// How soon a rank with a value notices that another has left.
constexpr Duration kLookAtRosterEvery = std::chrono::milliseconds(20);

// So that those who asked get an error of the same kind.
std::exception_ptr for_askers(const std::exception& error) {
  using Kind = rpc::Failure::Kind;
  const Kind kind = dynamic_cast<const TimeoutError*>(&error) != nullptr ? Kind::timed_out
                    : dynamic_cast<const UsageError*>(&error) != nullptr ? Kind::wrong_arguments
                                                                         : Kind::lost;
  return std::make_exception_ptr(rpc::Failure{kind, error.what()});
}

Value value_from(Future<>& reply, const Collective& collective) {
  if (!reply.wait()) throw CancelledError(collective.what + " was interrupted");
  try {
    return reply.get();
  } catch (const WrongArgumentsError& error) {
    throw UsageError(error.what());
  } catch (const TimeoutError& error) {
    throw TimeoutError(
        fmt::format("{} timed out, since not every rank has come: {}", collective.what, error.what()));
  } catch (const PeerLostError& error) {
    throw PeerLostError(fmt::format("{} failed: {}", collective.what, error.what()));
  }
}

}  // namespace

// The answers to this rank's asks. Those that are still to come are cancelled with it.
class Collectives::Replies {
 public:
  explicit Replies(const Collective& collective) noexcept : collective_(collective) {}
  Replies(const Replies&) = delete;
  Replies& operator=(const Replies&) = delete;
  ~Replies() {
    for (const Reply& reply : replies_) {
      if (reply.future.valid()) reply.future.cancel();
    }
  }

  void add(Future<> future) { replies_.push_back({.future = std::move(future)}); }
  void add(const Value& own) { replies_.push_back({.value = own}); }

  // A rank that has found itself in another collective takes its own ask back, so that may never come.
  void throw_if_refused() {
    for (Reply& reply : replies_) {
      try {
        if (reply.future.valid() && reply.future.ready()) reply.value = value_from(reply.future, collective_);
      } catch (const UsageError&) {
        throw;
      } catch (const Error&) {
        reply.error = std::current_exception();
      }
    }
  }

  std::vector<Value> take() {
    std::vector<Value> values;
    values.reserve(replies_.size());
    for (Reply& reply : replies_) {
      if (reply.error) std::rethrow_exception(reply.error);
      values.push_back(reply.future.valid() ? value_from(reply.future, collective_) : std::move(reply.value));
    }
    return values;
  }

 private:
  struct Reply {
    Future<> future;
    Value value;
    std::exception_ptr error;
  };

  const Collective& collective_;
  std::vector<Reply> replies_;
};

Collectives::Collectives(rpc::Engine& engine, const Roster& roster) : engine_(engine), roster_(roster) {
  const auto ask = [this](Responder<> responder, std::uint64_t series, std::uint64_t number,
                          std::string what) {
    on_ask(std::move(responder), series, number, std::move(what));
  };
  engine.registry().add(kAsk, detail::make_handler(ask), {});
}

std::vector<Value> Collectives::run(const Caller& caller, const Collective& collective, const Value& own) {
  const core::Time deadline = core::after(collective.timeout);
  const bool has_value = collective.root.value_or(collective.own_rank) == collective.own_rank;
  const std::uint64_t id = series_of(collective.ranks);
  std::unique_lock lock(mutex_);
  Series& series = series_[id];
  const std::uint64_t number = series.begun++;
  if (has_value) series.meetings.try_emplace(number);
  const auto misdirected =
      has_value ? decltype(series.meetings)::node_type() : series.meetings.extract(number);
  lock.unlock();
  if (misdirected) {
    for (auto& [rank, ask] : misdirected.mapped().asks) {
      ask.responder.fail(for_askers(UsageError(fmt::format("rank {} is in a {}, and rank {} in a {}", rank,
                                                           ask.what, collective.own_rank, collective.what))));
    }
  }

  Replies replies(collective);
  for (const int rank : collective.root ? std::vector{*collective.root} : collective.ranks) {
    rank == collective.own_rank ? replies.add(own)
                                : replies.add(caller.with_options({.mode = Mode::pickle})
                                                  .call_async(rank, kAsk, id, number, collective.what));
  }
  if (has_value) answer(collective, series, number, own, deadline, replies);
  return replies.take();
}

// By incarnations, so that all count from zero again once one has been restarted.
std::uint64_t Collectives::series_of(const std::vector<int>& ranks) const {
  std::string members;
  for (const int rank : ranks) members += fmt::format("{} ", roster_.find(rank)->incarnation);
  return serde::function_id(members);
}

void Collectives::on_ask(Responder<> responder, std::uint64_t series, std::uint64_t number,
                         std::string what) {
  const ServedCall call = ServedCall::current();
  std::unique_lock lock(mutex_);
  Series& known = series_[series];
  if (number < known.begun && !known.meetings.contains(number)) {
    const std::exception_ptr failure = known.last_failure;
    lock.unlock();
    return responder.fail(
        failure ? failure : for_askers(UsageError("this rank was in another collective than a " + what)));
  }
  Meeting& meeting = known.meetings[number];
  const bool differs = what != meeting.what;
  // One that it replaces is from before a retry, and is dropped outside the lock.
  const auto replaced = meeting.asks.extract(call.caller());
  meeting.asks.emplace(call.caller(), Ask{std::move(responder), call, std::move(what)});
  const auto bell =
      differs || meeting.asks.size() >= meeting.awaited ? std::move(meeting.bell) : decltype(meeting.bell)();
  lock.unlock();
  if (bell) bell->finish();
}

void Collectives::await_asks(const Collective& collective, Meeting& meeting, core::Time deadline,
                             Replies& replies) {
  while (true) {
    std::vector<int> missing;
    const auto bell = detail::make_ref<detail::PendingResult<void>>();
    std::unique_lock lock(mutex_);
    for (const int rank : collective.ranks) {
      const auto ask = meeting.asks.find(rank);
      if (ask != meeting.asks.end() && ask->second.what != collective.what) {
        throw UsageError(fmt::format("rank {} is in a {}, and rank {} in a {}", collective.own_rank,
                                     collective.what, rank, ask->second.what));
      }
      if (rank != collective.own_rank && (ask == meeting.asks.end() || ask->second.call.cancelled()))
        missing.push_back(rank);
    }
    if (missing.empty()) return;
    meeting.bell = bell;
    meeting.awaited = collective.ranks.size() - 1;
    meeting.what = collective.what;
    lock.unlock();

    for (const int rank : missing) {
      const std::optional<MemberInfo> member = roster_.find(rank);
      if (!member->is_present()) {
        throw PeerLostError(
            fmt::format("{} failed: rank {} ({}) has left the group", collective.what, rank, member->name));
      }
    }
    if (engine_.closing()) throw PeerLostError(collective.what + " failed: this agent has left its group");
    if (core::Interruption::requested()) throw CancelledError(collective.what + " was interrupted");
    if (core::Clock::now() >= deadline) {
      throw TimeoutError(fmt::format("{} timed out after {:g} s, without rank{} {}", collective.what,
                                     core::seconds(collective.timeout), missing.size() == 1 ? "" : "s",
                                     fmt::join(missing, ", ")));
    }
    if (!bell->wait(kLookAtRosterEvery)) replies.throw_if_refused();
  }
}

void Collectives::answer(const Collective& collective, Series& series, std::uint64_t number, const Value& own,
                         core::Time deadline, Replies& replies) {
  std::unique_lock lock(mutex_);
  Meeting& meeting = series.meetings.at(number);
  lock.unlock();
  const auto end = [&](const std::exception_ptr& failure) {
    lock.lock();
    const auto ended = series.meetings.extract(number);
    series.last_failure = failure;
    lock.unlock();
    for (auto& [rank, ask] : ended.mapped().asks)
      failure ? ask.responder.fail(failure) : ask.responder.reply(own);
  };
  try {
    await_asks(collective, meeting, deadline, replies);
  } catch (const std::exception& error) {
    end(for_askers(error));
    throw;
  }
  end(nullptr);
}

}  // namespace tensorcall::agents
