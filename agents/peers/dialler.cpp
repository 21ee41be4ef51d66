#include "agents/peers/dialler.h"

#include <fmt/core.h>

namespace tensorcall::agents {

using namespace std::chrono_literals;

struct Dialler::Means {
  std::shared_ptr<rpc::Engine> engine;
  std::shared_ptr<Authenticator> authenticator;
  std::vector<std::shared_ptr<Transport>> transports;
  Purpose purpose;
};

// One step at a time.
class Dialler::Attempt : public std::enable_shared_from_this<Attempt> {
 public:
  Attempt(const std::shared_ptr<const Means>& means, MemberInfo member,
          std::function<void(Dialled)> on_dialled)
      : means_(means), member_(std::move(member)), on_dialled_(std::move(on_dialled)) {}

  void try_transport(const Means& means, std::size_t choice) {
    Transport& transport = *means.transports[choice];
    // The outcome may come on the event loop, which must neither write calls nor free their arguments.
    const auto on_handshake = [self = shared_from_this(), engine = means.engine,
                               choice](HandshakeResult result) {
      engine->scheduler().post_urgent(detail::make_task([self, choice, result = std::move(result)]() mutable {
        self->on_outcome(choice, std::move(result));
      }));
    };
    const auto offered = member_.endpoints.find(transport.name());
    if (offered == member_.endpoints.end())
      return on_handshake({.refusal = "the peer does not listen on it"});
    try {
      means.authenticator->connect(transport, offered->second, means.purpose, on_handshake,
                                   member_.incarnation);
    } catch (const std::exception& error) {
      on_handshake({.refusal = error.what()});
    }
  }

 private:
  void on_outcome(std::size_t choice, HandshakeResult result) {
    const auto means = means_.lock();
    if (!means) return;
    const std::string name = means->transports[choice]->name();
    if (result.connection) return on_dialled_({std::move(result), name, std::move(refusals_)});
    refusals_[name] = result.refusal;
    // A member with no other transport can only be on this machine.
    is_absent_ = is_absent_ || result.kind == Refusal::Kind::nobody_listens ||
                 (result.kind == Refusal::Kind::nobody_listens_here && member_.endpoints.size() == 1);
    if (choice + 1 != means->transports.size()) return try_transport(*means, choice + 1);
    on_dialled_({.refusals = refusals_, .is_absent = member_.can_be_dialled() && found_nobody()});
  }

  // The built-in transports tell a closed port from a silent network. A user's need not, so of that a quick
  // refusal must do.
  bool found_nobody() const {
    const auto has = [&](const char* name) { return member_.endpoints.contains(name); };
    const bool can_tell =
        has("tcp") || has("tensorpipe") || has("ucx") || (has("shm") && member_.endpoints.size() == 1);
    return is_absent_ || (!can_tell && core::Clock::now() < soon_);
  }

  const std::weak_ptr<const Means> means_;
  const MemberInfo member_;
  const std::function<void(Dialled)> on_dialled_;
  const core::Time soon_ = core::after(1s);
  std::map<std::string, std::string> refusals_;
  bool is_absent_ = false;
};

Dialler::Dialler(std::shared_ptr<rpc::Engine> engine, std::shared_ptr<Authenticator> authenticator,
                 std::vector<std::shared_ptr<Transport>> transports, Purpose purpose)
    : means_(std::make_shared<const Means>(
          Means{std::move(engine), std::move(authenticator), std::move(transports), purpose})) {}

void Dialler::dial(MemberInfo member, std::function<void(Dialled)> on_dialled) const {
  std::make_shared<Attempt>(means_, std::move(member), std::move(on_dialled))->try_transport(*means_, 0);
}

std::string describe(const std::map<std::string, std::string>& refusals) {
  std::string text;
  for (const auto& [name, reason] : refusals)
    text += fmt::format("{}{}: {}", text.empty() ? "" : "; ", name, reason);
  return text;
}

}  // namespace tensorcall::agents
