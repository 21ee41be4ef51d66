// What the blocks that serve functions have in common. Thread-safe.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include <tensorcall/agent.h>

namespace tensorcall::training {

template <class... Args>
[[noreturn]] void misuse(fmt::format_string<Args...> format, Args&&... args) {
  throw UsageError(fmt::format(format, std::forward<Args>(args)...));
}

// The functions of one table or model.
class Service {
 public:
  // Throws UsageError for an empty name.
  Service(ProcessGroupAgent& agent, std::string_view kind, std::string_view name);

  ProcessGroupAgent& agent() const noexcept { return *agent_; }
  const std::string& name() const noexcept { return name_; }
  // Such as "the table 'items'".
  const std::string& title() const noexcept { return title_; }

  // The same service, for its functions that never block. Those do not wait for the user's handlers.
  Service internal() const;
  // The same, for those of them that answer after an event which may never come. `shutdown` does not wait
  // for their calls.
  Service watching() const;

  // The same service, whose calls have that timeout.
  Service with_timeout(Duration timeout) const;
  Duration timeout() const noexcept { return timeout_.value_or(agent_->options().call_timeout); }

  template <class F>
  void serve(std::string_view verb, F function, const ServeOptions& options = {}) const {
    agent_->serve(prefix_ + std::string(verb), std::move(function), options);
  }

  template <class Result = void, class... Args>
  Future<Result> start(int rank, std::string_view verb, Args&&... args) const {
    return agent_->with_options({.timeout = timeout_})
        .call_async<Result>(rank, prefix_ + std::string(verb), std::forward<Args>(args)...);
  }

  // What a handler threw on purpose is thrown here as the same kind of error.
  template <class Result>
  static Result finish(Future<Result> future) {
    if (!future.wait()) {
      future.cancel();
      throw CancelledError("the call was interrupted", true);
    }
    try {
      return future.get();
    } catch (const RemoteError& error) {
      rethrow_as_own(error);
    }
  }

  template <class Result = void, class... Args>
  Result call(int rank, std::string_view verb, Args&&... args) const {
    return finish(start<Result>(rank, verb, std::forward<Args>(args)...));
  }

  // A call without arguments that may take this long, even if the agent's timeout is shorter.
  void call_for_at_least(Duration timeout, int rank, std::string_view verb) const;

  // Served last, it says that the others are served too.
  void serve_description(std::string description) const;
  // Waits for that, since a rank may make its object after `join`.
  std::string await_description(int rank) const;
  // Waits until the rank has joined, which in an elastic group may be after this one. Throws TimeoutError.
  void await_member(int rank) const;

  // Those that were in the group, and are no longer. In an elastic group, others may be yet to come.
  std::vector<int> those_that_left(std::vector<int> ranks) const;

 private:
  [[noreturn]] static void rethrow_as_own(const RemoteError& error);
  Service with_prefix(std::string_view prefix) const;
  bool has_ever_joined(int rank) const;

  ProcessGroupAgent* agent_;
  std::string name_;
  // Such as "table/items/", and the same after its prefix.
  std::string path_;
  std::string prefix_;
  std::string title_;
  std::optional<Duration> timeout_;
};

}  // namespace tensorcall::training
