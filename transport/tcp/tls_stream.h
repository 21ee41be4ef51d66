// TLS over a TCP socket. OpenSSL only sees memory: it would make two system calls for each record of 16 KiB,
// and raise SIGPIPE. Calls must not overlap.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include <tensorcall/detail/small_vector.h>
#include <tensorcall/transport.h>

#include "transport/tcp/tcp_socket.h"
#include "transport/tcp/tls_key.h"

namespace tensorcall::transport {

class TlsStream final : public ByteStream {
 public:
  // The two ends have different keys.
  class WrongKey : public Error {
   public:
    using Error::Error;
  };

  // `early` has been read from the socket already.
  TlsStream(TcpSocket socket, std::span<const std::byte> early, std::shared_ptr<const TlsKey> key,
            TlsRole role);
  TlsStream(const TlsStream&) = delete;
  TlsStream& operator=(const TlsStream&) = delete;

  // Takes nothing until the handshake is done. Of what it takes, some may wait for `flush`.
  std::size_t write(std::span<const iovec> spans) override;
  // This also runs the handshake.
  std::size_t read(std::span<const iovec> spans) override;
  // Returns whether nothing is left unsent.
  bool flush();
  void on_ready() noexcept { socket_.on_ready(); }
  void trim();

  bool is_established() const noexcept { return is_established_; }
  bool has_unsent() const noexcept { return !outgoing_.empty(); }
  // `read` has something to do even if the socket has nothing new.
  bool has_unread() const noexcept;
  // What the socket has moved.
  Connection::Traffic traffic() const noexcept { return traffic_; }
  const TcpSocket& socket() const noexcept { return socket_; }

 private:
  struct Bio;

  void shake_hands();
  void seal(const std::byte* data, std::size_t size);
  bool fill();
  [[noreturn]] void fail();

  TcpSocket socket_;
  const std::shared_ptr<const TlsKey> key_;
  const std::unique_ptr<SSL, FreeTls> session_;
  bool is_established_ = false;
  std::uint32_t records_under_key_ = 0;
  Connection::Traffic traffic_;

  // Records, of which the socket has taken the first `sent_` bytes.
  detail::SmallVector<std::byte, 256> outgoing_;
  std::size_t sent_ = 0;

  Buffer incoming_;
  // The part of it that OpenSSL has not taken.
  std::span<const std::byte> unread_;
  bool wants_larger_reads_ = false;
  // OpenSSL has asked for more than there is. That tells a pause from a failure without its error queue,
  // which belongs to the thread, and would have to be cleared before each call.
  bool is_starved_ = false;
};

}  // namespace tensorcall::transport
