#include "agents/collectives/broadcast_relay.h"

#include <algorithm>
#include <array>

#include "core/os/interruption.h"
#include "core/os/system.h"
#include "rpc/message/size_limits.h"
#include "serde/codec.h"

namespace tensorcall::agents {
namespace {

constexpr std::string_view kDeliver = "tensorcall:internal/relay/broadcast";
constexpr Duration kPingEvery = std::chrono::milliseconds(500);

}  // namespace

BroadcastRelay::Inbox::Inbox(BroadcastRelay& owner, Key key) : owner_(owner), key_(std::move(key)) {
  const std::lock_guard lock(owner_.mutex_);
  owner_.inboxes_[key_] = this;
}

BroadcastRelay::Inbox::~Inbox() {
  const std::lock_guard lock(owner_.mutex_);
  owner_.inboxes_.erase(key_);
}

Value BroadcastRelay::Inbox::value_for(Value answer) {
  const std::lock_guard lock(owner_.mutex_);
  for (auto& [token, value] : values_) {
    if (answer == detail::to_value(token)) return std::move(value);
  }
  return answer;
}

BroadcastRelay::BroadcastRelay(rpc::Engine& engine, Relay& relay) : engine_(engine), relay_(relay) {
  const auto deliver = [this](std::uint64_t series, std::uint64_t number, std::string token, Value value) {
    const std::lock_guard lock(mutex_);
    const auto inbox = inboxes_.find({series, number});
    if (inbox != inboxes_.end()) inbox->second->values_.emplace(std::move(token), std::move(value));
  };
  engine.registry().add(kDeliver, detail::make_handler(deliver), {});
}

void BroadcastRelay::answer(Key key, SeriesTable::Asks asks, const Value& value, core::Time deadline) {
  std::string token;
  const Relay::Started started = start(key, asks, token, value);
  std::vector<Delivery> deliveries;
  try {
    std::size_t target = 0;
    for (auto& [rank, ask] : asks) {
      if (const auto call = started.upload ? started.calls[target++] : detail::Ref<detail::Pending>()) {
        deliveries.push_back(answer_after(static_cast<rpc::Call&>(*call), std::move(ask.responder), token));
      } else {
        ask.responder.reply(value);
      }
    }
    await(std::move(deliveries), deadline);
  } catch (...) {
    if (started.upload) started.upload->end_borrow();
    throw;
  }
  if (started.upload) started.upload->end_borrow();
}

// Nothing is started if the value is to go directly. That also reports a value that cannot be sent.
Relay::Started BroadcastRelay::start(Key key, const SeriesTable::Asks& asks, std::string& token,
                                     const Value& value) {
  if (value.is_none() || asks.size() < 2) return {};
  Relay::Callees callees;
  for (const auto& [rank, ask] : asks) callees.push_back({relay_.link_to(rank)});
  const std::vector<std::string> machines = relay_.machines_of(callees);
  if (std::ranges::all_of(machines, &std::string::empty)) return {};
  token = core::random_hex(16);
  const std::array arguments{detail::to_value(key.first), detail::to_value(key.second),
                             detail::to_value(token), value};
  rpc::Encoded encoded;
  try {
    const rpc::AnyPeerSizeLimits limits(engine_.intake().limits);
    serde::encode(arguments, {Mode::pickle, engine_.checksums(), &encoded.references, &limits},
                  encoded.preamble, encoded.frame);
    for (const Value& reference : encoded.references) engine_.references().require_own(reference);
  } catch (const Error&) {
    return {};
  }
  const auto route = relay::Route::plan(machines, Relay::relayable_bytes(encoded.frame));
  if (route.stops.empty()) return {};
  // Each rank has a deadline of its own, which may be later than the root's.
  return relay_.start(route, callees, kDeliver, encoded, {.timeout = kNoTimeout});
}

BroadcastRelay::Delivery BroadcastRelay::answer_after(rpc::Call& call, Responder<> responder,
                                                      const std::string& token) {
  const SeriesTable::Signal answered = detail::make_ref<detail::Pending>();
  call.on_end(detail::make_task(
      [call = detail::Ref<rpc::Call>::to(call), responder = std::move(responder), token, answered]() mutable {
        const auto fail = [&](rpc::Failure::Kind kind, const Error& error) {
          responder.fail(std::make_exception_ptr(rpc::Failure{kind, error.what()}));
        };
        try {
          call->take();
          responder.reply(detail::to_value(token));
        } catch (const SerializationError& error) {
          fail(rpc::Failure::Kind::serialization, error);
        } catch (const OverloadedError& error) {
          fail(rpc::Failure::Kind::overloaded, error);
        } catch (const Error& error) {
          fail(rpc::Failure::Kind::lost, error);
        }
        answered->finish();
      }));
  return {call.link, answered};
}

// The root may leave as soon as it returns, so it stays for those who may still need it.
void BroadcastRelay::await(std::vector<Delivery> deliveries, core::Time deadline) const {
  while (!deliveries.empty() && core::Clock::now() < deadline) {
    const core::Time until = std::min(deadline, core::after(kPingEvery));
    for (const Delivery& each : deliveries) {
      each.answered->wait(until - core::Clock::now());
      if (core::Interruption::requested() || engine_.closing()) return;
    }
    std::erase_if(deliveries, [](const Delivery& each) {
      return each.answered->ready() || (each.ping && each.ping->ready() && each.ping->find_error());
    });
    for (Delivery& each : deliveries) {
      if (!each.ping || each.ping->ready())
        each.ping = relay::call(each.link, relay::kPing, relay::kSilenceTimeout);
    }
  }
}

}  // namespace tensorcall::agents
