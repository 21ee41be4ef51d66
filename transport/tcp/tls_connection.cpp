#include "transport/tcp/tls_connection.h"

namespace tensorcall::transport {

TlsConnection::TlsConnection(TcpConnection&& plain, std::shared_ptr<const TlsKey> key, TlsRole role)
    : stream_(std::move(plain.socket_), plain.reader_.unparsed(), std::move(key), role) {}

bool TlsConnection::flush(std::vector<Frame>& finished) {
  const std::uint64_t before = traffic().sent;
  const bool wrote = stream_.flush() && writer_.flush(finished);
  return wrote || traffic().sent != before;
}

// Part of a record is progress too: on a slow link it is all that shows the peer to be alive.
Connection::Step TlsConnection::receive(Frame& frame, const Intake& intake) {
  const std::uint64_t before = traffic().received;
  const Step step = reader_.receive(frame, intake);
  return step == Step::idle && traffic().received != before ? Step::progress : step;
}

Connection::Wakeup TlsConnection::arm(const Waker& /*waker*/) {
  return {.now = reader_.has_work() || stream_.has_unread(),
          .descriptor = stream_.socket().descriptor(),
          .readable = true,
          .writable = stream_.has_unsent() || (is_established() && !writer_.idle()),
          .is_drained = stream_.socket().is_drained()};
}

void TlsConnection::on_ready() {
  stream_.on_ready();
  reader_.expect_bytes();
}

void TlsConnection::trim() {
  writer_.trim();
  stream_.trim();
}

}  // namespace tensorcall::transport
