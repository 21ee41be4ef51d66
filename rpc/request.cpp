#include "rpc/request.h"

#include <atomic>

#include <fmt/core.h>

#include "rpc/engine.h"
#include "rpc/failure.h"
#include "rpc/gifts.h"
#include "serde/codec.h"
#include "transport/outgoing.h"

namespace tensorcall::rpc {
namespace {

// The caller keeps the exact deadline. This one only saves work that nobody waits for, so it may be late.
core::Time deadline_of(const serde::Preamble& preamble) {
  constexpr std::uint64_t kLongest =
      std::chrono::duration_cast<std::chrono::microseconds>(kNoTimeout).count();
  if (preamble.remaining_us == 0 || preamble.remaining_us >= kLongest) return core::kNever;
  return core::after(std::chrono::microseconds(preamble.remaining_us), core::coarse_now() + core::kCoarseLag);
}

void require_positional(const detail::Values& arguments, const detail::Handler& handler) {
  const detail::Tag tag = arguments.empty() ? detail::Tag::none : detail::ValueAccess::tag(arguments.back());
  if (tag == detail::Tag::keywords && !handler.is_python())
    throw WrongArgumentsError("it is a C++ function, which takes no keyword arguments");
  if (tag == detail::Tag::pickled_arguments && !handler.is_python())
    throw WrongArgumentsError(
        "it is a C++ function, which takes only plain data and tensors, not Python objects");
}

}  // namespace

// What outlives the request if the handler answers later. Thread-safe.
class Request::Answer final : public detail::Invocation, public Scheduler::WaitObserver {
 public:
  explicit Answer(Request& request)
      : link_(std::move(request.link_)),
        function_(request.function_),
        id_(request.preamble_.id),
        function_id_(request.preamble_.function),
        one_way_(request.preamble_.kind == serde::Kind::one_way),
        credit_(share_of(link_->engine().credit_bytes(), charge_for(request.frame_))) {}

  ~Answer() override {
    if (one_way_ || answered_.load(std::memory_order_relaxed)) return;
    fail(std::make_exception_ptr(UsageError("the handler dropped its Responder without answering")));
  }

  Link& link() const noexcept { return *link_; }

  void reply(const Value& result) noexcept override {
    if (!claim() || one_way_) return;
    try {
      serde::Preamble preamble{.kind = serde::Kind::reply, .id = id_};
      Frame frame;
      const serde::EncodeOptions options{function_->options.mode, link_->engine().checksums()};
      serde::encode({&result, result.is_none() ? 0U : 1U}, options, preamble, frame);
      keep_shared_gifts({&result, 1}, frame);
      transport::check_outgoing(frame, link_->peer_intake());
      link_->engine().stage(frame);
      link_->answer(preamble, frame, take_credit());
    } catch (const std::exception& error) {
      const bool on_device = dynamic_cast<const DeviceError*>(&error) != nullptr;
      send({on_device ? Failure::Kind::device : Failure::Kind::serialization,
            fmt::format("it ran, but its result cannot be sent: {}", error.what())});
    }
  }

  void fail(const std::exception_ptr& error) noexcept override { refuse(Failure::from(error)); }

  void refuse(const Failure& failure) noexcept {
    if (claim()) send(failure);
  }

  void on_wait() noexcept override { link_->free_credit(take_credit(), false); }

  void on_handler_end() noexcept {
    if (one_way_ || credit_.load(std::memory_order_relaxed) != 0) link_->free_credit(take_credit(), one_way_);
  }

 private:
  // Relaxed: one thread gets the old value, which stands for no other data. Unless a Responder is about,
  // there is only one thread, and no need for a locked instruction.
  template <class T>
  T swap(std::atomic<T>& word, std::type_identity_t<T> value) noexcept {
    if (!unique()) return word.exchange(value, std::memory_order_relaxed);
    const T old = word.load(std::memory_order_relaxed);
    word.store(value, std::memory_order_relaxed);
    return old;
  }

  // Whether this is the answer that counts.
  bool claim() noexcept { return !lineage().forked() && !swap(answered_, true); }

  std::uint64_t take_credit() noexcept { return swap(credit_, 0); }

  void send(const Failure& failure) noexcept {
    // Leaving is what makes calls fail now. The link is about to close, which tells the caller just that.
    if (link_->engine().closing()) return;
    serde::Preamble preamble{.kind = one_way_ ? serde::Kind::one_way_failure : serde::Kind::failure,
                             .id = id_,
                             .function = function_id_};
    Frame frame;
    encode_failure(failure, link_->peer_intake().limits.max_message_bytes, preamble, frame);
    link_->answer(preamble, frame, take_credit());
  }

  const std::shared_ptr<Link> link_;
  const Function* const function_;
  const std::uint64_t id_;
  const std::uint64_t function_id_;
  const bool one_way_;
  std::atomic<std::uint64_t> credit_;
  std::atomic<bool> answered_{false};
};

Request::Request(std::shared_ptr<Link> link, Function* function, const serde::Preamble& preamble,
                 Frame&& frame)
    : link_(std::move(link)),
      function_(function),
      preamble_(preamble),
      frame_(std::move(frame)),
      deadline_(deadline_of(preamble)) {}

void Request::schedule(std::unique_ptr<Request> request) {
  Scheduler& scheduler = request->link_->engine().scheduler();
  if (Function* function = request->function_; function != nullptr && function->options.serial) {
    function->strand.post(std::move(request), scheduler);
  } else {
    scheduler.post(std::move(request));
  }
}

void Request::run() noexcept {
  const auto answer = detail::make_ref<Answer>(*this);
  Scheduler::observe_wait(answer.get());
  try {
    serve(*answer);
  } catch (const WrongArgumentsError& error) {
    answer->refuse({Failure::Kind::wrong_arguments, error.what()});
  } catch (const SerializationError& error) {
    answer->refuse(
        {Failure::Kind::serialization, fmt::format("the peer cannot read its arguments: {}", error.what())});
  } catch (const DeviceError& error) {
    answer->refuse({Failure::Kind::device, fmt::format("it did not run: {}", error.what())});
  } catch (...) {
    answer->fail(std::current_exception());
  }
  if (answer->lineage().forked()) return;
  Scheduler::observe_wait(nullptr);
  answer->on_handler_end();
  if (function_ != nullptr && function_->options.serial)
    function_->strand.next(answer->link().engine().scheduler());
}

void Request::serve(Answer& answer) {
  Engine& engine = answer.link().engine();
  if (engine.closing()) return;
  if (function_ == nullptr)
    return answer.refuse({Failure::Kind::unknown_function, engine.registry().describe()});
  if (core::coarse_now() > deadline_) return answer.refuse({Failure::Kind::expired});
  detail::Values arguments;
  serde::decode(preamble_, frame_, engine.intake().limits, arguments);
  frame_.parts.clear();
  require_positional(arguments, *function_->handler);
  function_->handler->invoke(arguments, answer);
}

}  // namespace tensorcall::rpc
