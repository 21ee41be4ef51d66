#include "tests/chaos/workload.h"

#include <cxxabi.h>

#include <array>
#include <memory>
#include <thread>

#include "tests/chaos/journal.h"

namespace chaos {
namespace {

using namespace std::chrono_literals;

// A call's number begins with its caller's.
constexpr std::uint64_t kCallsPerLife = 1'000'000'000;
constexpr std::array kStyleNames{"blocking", "async", "cancelled", "one-way", "nested"};

std::string class_of(const tc::Error& error) {
  const std::unique_ptr<char, decltype(&std::free)> name(
      abi::__cxa_demangle(typeid(error).name(), nullptr, nullptr, nullptr), &std::free);
  const std::string qualified = name.get();
  return qualified.substr(qualified.rfind(':') + 1);
}

std::string describe_reply(const tc::Value& reply) {
  const std::optional<Label> label = Parcel::open(reply);
  if (!label) return "outcome=garbled";
  return fmt::format("outcome=result answers={} from={} bytes={}", label->call, label->life, label->bytes);
}

// Any other exception ends the process, which fails the run.
template <class Finish>
std::string end(std::uint64_t call, Finish finish) noexcept {
  std::string outcome;
  try {
    outcome = finish();
  } catch (const tc::Error& error) {
    outcome =
        fmt::format("outcome={} may_have_run={:d} | {}", class_of(error), error.may_have_run(), error.what());
  }
  if (!outcome.empty()) note("end call={} {}", call, outcome);
  return outcome;
}

}  // namespace

void Workload::serve_on(tc::ProcessGroupAgent& agent) {
  agent_ = &agent;
  agent.serve("echo", [this](const tc::Value& request) { return answer(receive(request)); });
  agent.serve("serial",
              [this](const tc::Value& request) {
                const Label label = receive(request);
                tc::Value reply = answer(label);
                note("returned call={}", label.call);
                return reply;
              },
              {.serial = true});
  agent.serve("nest", [this](const tc::Value& request) {
    const Label label = receive(request);
    make_any(Style::nested);
    return answer(label);
  });
  agent.serve("throw", [](const tc::Value& request) {
    receive(request);
    throw std::runtime_error("as it was asked to");
  });
  // Nothing but its deadline or a fault ends such a call.
  agent.serve("ignore", [this](tc::Responder<> responder, const tc::Value& request) {
    receive(request);
    const std::lock_guard lock(mutex_);
    ignored_.push_back(std::move(responder));
  });
}

std::string Workload::make(Plan plan) {
  const std::uint64_t call = plan.label.call = life_ * kCallsPerLife + ++calls_;
  plan.label.life = life_;
  const auto parcel = std::make_shared<Parcel>(plan.label);
  if (plan.is_garbled) parcel->flip_a_bit();
  const tc::Value request = parcel->lend(plan.mode);
  tc::CallOptions options{.timeout = plan.timeout, .mode = plan.mode};
  if (plan.is_retried) options.retry = tc::Retry{.attempts = 8, .backoff = 20ms};
  const tc::Caller caller = agent_->with_options(options);
  const tc::Duration left =
      plan.style == Style::nested ? tc::ServedCall::current().remaining() : tc::kNoTimeout;

  note(
      "start call={} peer={} function={} style={} mode={} bytes={} reply_bytes={} timeout={:.6f} "
      "retried={:d}",
      call, plan.peer, plan.function, kStyleNames.at(static_cast<std::size_t>(plan.style)),
      to_string(plan.mode), plan.label.bytes, plan.label.reply_bytes,
      Seconds(std::min(plan.timeout, left)).count(), plan.is_retried);
  return end(call, [&]() -> std::string {
    if (plan.style == Style::blocking || plan.style == Style::nested)
      return describe_reply(caller.call(plan.peer, plan.function, request));
    if (plan.style == Style::one_way) {
      caller.send(plan.peer, plan.function, request);
      return "outcome=sent";
    }
    const tc::Future<void> ended =
        caller.call_async(plan.peer, plan.function, request).then([call, parcel](tc::Future<> reply) {
          end(call, [&] { return describe_reply(reply.get()); });
        });
    if (plan.style == Style::cancelled && !ended.wait(plan.cancel_after))
      note("cancel call={} in_time={:d}", call, ended.cancel());
    return {};
  });
}

void Workload::make_any(Style style) {
  std::mt19937_64 random((seed_ << 48) + life_ * kCallsPerLife + ++plans_);
  make(Plan::draw(random, style, peers_));
}

Label Workload::receive(const tc::Value& request) {
  const int caller = tc::ServedCall::current().caller();
  const std::optional<Label> label = Parcel::open(request);
  if (!label) {
    note("garbled caller={}", caller);
    throw std::runtime_error("the request has a wrong byte");
  }
  note("ran call={} caller={}", label->call, caller);
  return *label;
}

tc::Value Workload::answer(const Label& request) const {
  std::this_thread::sleep_for(1ms * request.delay_ms);
  return Parcel({.call = request.call, .life = life_, .bytes = request.reply_bytes})
      .copy(static_cast<tc::Mode>(request.reply_mode));
}

}  // namespace chaos
