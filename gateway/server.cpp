// A gateway's listener and its sessions. Thrift's own servers would hold a stranger's connection for good,
// and leave their sockets open in a forked child.

#include <cstdlib>
#include <list>

#include <fmt/core.h>

#include "agents/config/addresses.h"
#include "agents/config/option_text.h"
#include "agents/config/token.h"
#include "agents/config/validate_options.h"
#include "agents/group.h"
#include "gateway/session.h"
#include "transport/tcp/tcp_transport.h"

namespace tensorcall {
namespace gateway {
namespace {

constexpr Duration kSweepEvery = std::chrono::milliseconds(250);

void settle_secret(GatewayOptions& options, const Options& group) {
  const char* variable = std::getenv("TENSORCALL_GATEWAY_SECRET");
  options.secret =
      std::string(agents::trimmed(options.secret.empty() && variable != nullptr ? variable : options.secret));
  if (options.secret.empty() || options.secret.size() > 1024)
    throw UsageError(
        "the gateway needs a secret of at most 1024 bytes: give one, or set TENSORCALL_GATEWAY_SECRET");
  if (options.secret == agents::secret_of(group).token)
    throw UsageError(
        "the gateway's secret is the group's token, which would let every client join: choose another");
}

// Turning the group's TLS off says that the network is trusted.
void require_protection(const GatewayOptions& options, const Options& group) {
  if (agents::is_loopback(options.host)) return;
  if (options.tls_certificate.empty() && !options.allow_plaintext && group.tls != false) {
    throw UsageError(
        fmt::format("the gateway on {} has no tls_certificate, so whoever reads the network would learn its "
                    "secret. Give it one, or set allow_plaintext if something else protects that network",
                    options.host));
  }
  if (options.secret.size() < agents::kShortestSecret) {
    throw UsageError(
        fmt::format("the gateway's secret has fewer than {} bytes, which is too easy to guess for use beyond "
                    "loopback. Take the output of `openssl rand -hex 32`",
                    agents::kShortestSecret));
  }
}

GatewayOptions settled(GatewayOptions options, const Options& group) {
  agents::require_sound_text("host", options.host);
  agents::require_sound_text("tls_certificate", options.tls_certificate);
  agents::require_sound_text("tls_key", options.tls_key);
  settle_secret(options, group);
  if (options.functions.empty())
    throw UsageError("the gateway has no functions: name those that clients may call");
  for (const std::string& name : options.functions) {
    if (name.empty() || name.starts_with("tensorcall:"))
      throw UsageError(
          fmt::format("'{}' cannot be exported to a gateway, since it is no function of yours", name));
  }
  std::string_view host = agents::trimmed(options.host);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  options.host = std::string(host == "localhost" ? agents::kLoopback : host);
  if (!agents::is_address(options.host))
    throw UsageError(fmt::format("the gateway's host is '{}', but must be an IP address; 0.0.0.0 means all",
                                 options.host));
  require_protection(options, group);
  if (options.port < 0 || options.port > 65535)
    throw UsageError(fmt::format("the gateway's port is {}, but must be from 0 to 65535", options.port));
  constexpr std::uint64_t kLargestFrame = (std::uint64_t{2} << 30) - (32 << 20);
  if (options.max_message_bytes < 4096 || options.max_message_bytes > kLargestFrame) {
    throw UsageError(fmt::format("the gateway's max_message_bytes is {}, but must be from 4096 to {}",
                                 options.max_message_bytes, kLargestFrame));
  }
  return options;
}

}  // namespace

class Server {
 public:
  Server(ProcessGroupAgent& agent, const GatewayOptions& options)
      : context_{options, tls_context_for(options), {agent, options}},
        listener_(
            transport::listen_for_sockets(loop_, {options.host, static_cast<std::uint16_t>(options.port)},
                                          [this](core::Descriptor socket) { admit(std::move(socket)); })) {
    if (context_.tls || options.allow_plaintext || agents::is_loopback(options.host)) return;
    detail::Group::of(agent).engine().logger().log(
        LogLevel::warning,
        "the gateway on {} has no tls_certificate, so whoever reads the network learns its secret",
        options.host);
  }
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() {
    listener_.reset();
    loop_.stop();
    for (Session& session : sessions_) session.hang_up();
  }

  int port() const { return listener_->endpoint().port; }

 private:
  // These run on the loop's thread. The stranger that has waited longest makes room.
  void admit(core::Descriptor socket) {
    sessions_.remove_if([](const Session& each) { return each.has_ended(); });
    const auto is_stranger = [](const Session& each) { return !each.has_logged_in(); };
    const std::size_t strangers = std::ranges::count_if(sessions_, is_stranger);
    if (strangers >= transport::most_unproved_connections()) {
      const auto oldest = std::ranges::find_if(sessions_, is_stranger);
      if (oldest != sessions_.end()) evict(oldest);
    }
    sessions_.emplace_back(context_, std::move(socket));
    if (!std::exchange(is_sweeping_, true)) loop_.after(kSweepEvery, [this] { sweep(); });
  }

  // It may have logged in and begun a call just now, so its thread is not waited for.
  void evict(std::list<Session>::iterator session) {
    session->hang_up();
    sessions_.splice(sessions_.end(), sessions_, session);
  }

  void sweep() {
    sessions_.remove_if([](const Session& each) { return each.has_ended(); });
    for (Session& session : sessions_) {
      if (session.is_overdue()) session.hang_up();
    }
    is_sweeping_ = !sessions_.empty();
    if (is_sweeping_) loop_.after(kSweepEvery, [this] { sweep(); });
  }

  SessionContext context_;
  std::list<Session> sessions_;
  bool is_sweeping_ = false;
  core::EventLoop loop_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace gateway

Gateway::Gateway(ProcessGroupAgent& agent, GatewayOptions options)
    : server_(
          std::make_unique<gateway::Server>(agent, gateway::settled(std::move(options), agent.options()))),
      port_(server_->port()) {}

// A forked child has none of the threads, and its copies of the sockets are closed.
Gateway::~Gateway() {
  if (lineage_.forked()) std::ignore = server_.release();
}

}  // namespace tensorcall
