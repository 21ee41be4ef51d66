// Frames over TLS, on a TCP connection that began in the clear. Those that are sent during the handshake
// wait for it.
#pragma once

#include "transport/tcp/tcp_connection.h"
#include "transport/tcp/tls_stream.h"

namespace tensorcall::transport {

class TlsConnection final : public Connection {
 public:
  // All that follows the last frame of `plain`, either way, is TLS.
  TlsConnection(TcpConnection&& plain, std::shared_ptr<const TlsKey> key, TlsRole role);

  bool send(Frame& frame, bool more) override { return writer_.send(frame, more); }
  bool flush(std::vector<Frame>& finished) override;
  Step receive(Frame& frame, const Intake& intake) override;
  void detach(std::uint64_t ticket) override { writer_.detach(ticket); }
  bool detach_some(std::uint64_t ticket) override { return writer_.detach_some(ticket); }
  bool cancel(std::uint64_t ticket, std::vector<Frame>& finished) override {
    return writer_.cancel(ticket, finished);
  }
  Wakeup arm(const Waker& waker) override;
  void on_ready() override;
  void trim() override;
  Traffic traffic() const override { return stream_.traffic(); }
  std::string local_host() const override { return stream_.socket().local_host(); }
  std::string remote_host() const override { return stream_.socket().remote_host(); }

  bool is_established() const noexcept { return stream_.is_established(); }

 private:
  TlsStream stream_;
  FrameWriter writer_{stream_};
  FrameReader reader_{stream_};
};

}  // namespace tensorcall::transport
