// One client's connection to a gateway, served on a thread of its own: frames, the login, and its deadlines.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <string>
#include <thread>

#include "core/os/clock.h"
#include "gateway/Gateway.h"
#include "gateway/exports.h"
#include "gateway/protocol.h"
#include "gateway/stream.h"

namespace tensorcall::gateway {

// What the sessions of one gateway share.
struct SessionContext {
  const GatewayOptions options;
  const TlsContext tls;
  Exports exports;
  std::atomic<std::int32_t> connections{0};
  std::atomic<std::int64_t> bytes_sent{0};
  std::atomic<std::int64_t> bytes_received{0};
};

class Session final : private idl::GatewayIf {
 public:
  Session(SessionContext& context, core::Descriptor socket);
  // Hangs up, and waits for the thread.
  ~Session() override;

  // Any thread may call these.
  bool has_logged_in() const noexcept { return has_logged_in_; }
  bool has_ended() const noexcept { return has_ended_; }
  bool is_overdue() const noexcept { return core::Clock::now() > deadline_.load(); }
  void hang_up() noexcept;

 private:
  void login(const std::string& secret) override;
  void call(idl::Value& result, const std::string& name, const std::vector<idl::Value>& positional,
            const std::map<std::string, idl::Value>& keywords, double timeout) override;
  void list_functions(std::vector<std::string>& names) override;
  void statistics(idl::Statistics& all) override;
  void require_login() const;
  // Either side.
  bool has_hung_up() const noexcept;

  void run() noexcept;
  bool serve_frame();
  void answer(std::span<std::uint8_t> request);
  void refuse_large(std::uint32_t size);
  void refuse(std::span<std::uint8_t> request, const idl::GatewayError& error, bool is_framed = true);
  void allow(Duration time) noexcept;
  void read(std::span<std::uint8_t> bytes);
  void write(MemoryBuffer& reply, bool is_framed);

  SessionContext& context_;
  const core::Descriptor socket_;
  const Stream stream_;
  std::atomic<core::Time> deadline_;
  std::atomic<bool> has_logged_in_{false};
  std::atomic<bool> has_ended_{false};
  bool is_turned_away_ = false;
  std::thread thread_;
};

}  // namespace tensorcall::gateway
