// A program that is built against a wheel. Run on two ranks, it fails unless the library and the program
// share one C++ runtime: exceptions cross between them in both directions, with their types.
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <future>
#include <iostream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include <tensorcall/tensorcall.h>

namespace {

namespace tc = tensorcall;

struct OwnError : std::logic_error {
  using std::logic_error::logic_error;
};

void expect_that(bool holds, std::string_view what) {
  if (holds) return;
  std::cerr << "failed: " << what << '\n';
  std::_Exit(1);
}

template <class Expected, class Action>
Expected caught_from(Action action) {
  try {
    action();
  } catch (const Expected& error) {
    expect_that(std::uncaught_exceptions() == 0, "one count of the exceptions in flight");
    return error;
  }
  throw std::runtime_error("nothing was thrown");
}

void check_the_librarys_exceptions(tc::ProcessGroupAgent& agent) {
  const auto call_unknown = [&] { agent.call<std::int64_t>(1, "unknown"); };
  caught_from<tc::UnknownFunctionError>(call_unknown);
  caught_from<tc::Error>(call_unknown);
  caught_from<std::exception>(call_unknown);
  caught_from<tc::UsageError>([&] { agent.call<std::int64_t>(7, "throw"); });
  caught_from<tc::UnknownFunctionError>([&] { std::async(std::launch::async, call_unknown).get(); });
}

void check_the_programs_exceptions(tc::ProcessGroupAgent& agent) {
  for (const char* function : {"throw", "fail"}) {
    const auto error = caught_from<tc::RemoteError>([&] { agent.call<std::int64_t>(1, function); });
    expect_that(error.type_name().ends_with("OwnError"), "the library names a handler's exception");
  }
  auto next = agent.call_async<std::int64_t>(1, "one").then([](std::int64_t) { throw OwnError("later"); });
  expect_that(std::string(caught_from<OwnError>([&] { next.get(); }).what()) == "later",
              "a continuation's error");

  // From one of the library's threads, through the standard library's future.
  std::promise<void> promise;
  auto done = agent.call_async<std::int64_t>(1, "throw").then([&](tc::Future<std::int64_t> reply) {
    try {
      reply.get();
      promise.set_value();
    } catch (...) {
      promise.set_exception(std::current_exception());
    }
  });
  caught_from<tc::RemoteError>([&] { promise.get_future().get(); });
  done.get();
}

}  // namespace

int main() try {
  tc::ProcessGroupAgent agent(tc::Options::from_env());
  agent.serve("one", []() -> std::int64_t { return 1; });
  agent.serve("throw", []() -> std::int64_t { throw OwnError("thrown"); });
  agent.serve("fail", [](tc::Responder<std::int64_t> responder) {
    responder.fail(std::make_exception_ptr(OwnError("passed")));
  });
  agent.join();
  if (agent.rank() == 0) {
    check_the_librarys_exceptions(agent);
    check_the_programs_exceptions(agent);
    std::cout << "one runtime\n";
  }
  agent.shutdown();
} catch (const std::exception& error) {
  std::cerr << "failed: " << error.what() << '\n';
  return 1;
}
