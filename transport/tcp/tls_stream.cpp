#include "transport/tcp/tls_stream.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <new>

#include <fmt/core.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

namespace tensorcall::transport {
namespace {

constexpr std::size_t kRecord = SSL3_RT_MAX_PLAIN_LENGTH;
// Bytes for one system call: enough to make its cost small, and few enough to stay in the cache.
constexpr std::size_t kBatch = std::size_t{256} << 10;
constexpr std::size_t kFirstRead = std::size_t{4} << 10;
// AES-GCM is safe for 2^24.5 records under one key (RFC 8446, 5.5), which a training job passes in minutes.
// OpenSSL does not count them.
constexpr std::uint32_t kRecordsPerKey = 1 << 16;

// The server finds the key wrong, and tells the client by an alert that depends on OpenSSL's release.
bool means_wrong_key(int reason) {
  return reason == SSL_R_BINDER_DOES_NOT_VERIFY || reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER ||
         reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR;
}

}  // namespace

// What OpenSSL has in place of the socket.
struct TlsStream::Bio {
  static int write(BIO* bio, const char* data, std::size_t size, std::size_t* written) try {
    static_cast<TlsStream*>(BIO_get_data(bio))->outgoing_.append(std::as_bytes(std::span(data, size)));
    *written = size;
    return 1;
  } catch (const std::bad_alloc&) {
    return 0;
  }

  static int read(BIO* bio, char* data, std::size_t size, std::size_t* taken) {
    TlsStream& stream = *static_cast<TlsStream*>(BIO_get_data(bio));
    if (stream.unread_.empty()) {
      stream.is_starved_ = true;
      BIO_set_retry_read(bio);
      return 0;
    }
    BIO_clear_retry_flags(bio);
    *taken = std::min(size, stream.unread_.size());
    std::memcpy(data, stream.unread_.data(), *taken);
    stream.unread_ = stream.unread_.subspan(*taken);
    return 1;
  }

  static BIO* make(TlsStream& stream) {
    static const BIO_METHOD* const kMethod = [] {
      BIO_METHOD* method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "tensorcall");
      if (method == nullptr) throw std::bad_alloc();
      BIO_meth_set_write_ex(method, write);
      BIO_meth_set_read_ex(method, read);
      BIO_meth_set_ctrl(method,
                        [](BIO*, int command, long, void*) -> long { return command == BIO_CTRL_FLUSH; });
      return method;
    }();
    BIO* bio = BIO_new(kMethod);
    if (bio == nullptr) throw std::bad_alloc();
    BIO_set_data(bio, &stream);
    return bio;
  }
};

TlsStream::TlsStream(TcpSocket socket, std::span<const std::byte> early, std::shared_ptr<const TlsKey> key,
                     TlsRole role)
    : socket_(std::move(socket)),
      key_(std::move(key)),
      session_(key_->open(role)),
      traffic_{.received = early.size()},
      incoming_(Buffer::copy_of(early)),
      unread_(incoming_.bytes()) {
  BIO* bio = Bio::make(*this);
  SSL_set_bio(session_.get(), bio, bio);
  if (role == TlsRole::client) shake_hands();
}

// Whole records are sealed from where they lie. Shorter ranges are gathered, since a record costs as much as
// copying kilobytes does.
std::size_t TlsStream::write(std::span<const iovec> spans) {
  if (!is_established_ || !flush()) return 0;
  std::array<std::byte, kRecord> gathered;
  std::size_t held = 0;
  std::size_t total = 0;
  for (const iovec& span : spans) {
    for (std::span rest(static_cast<const std::byte*>(span.iov_base), span.iov_len); !rest.empty();) {
      const std::size_t size = std::min(rest.size(), kRecord - held);
      if (size == kRecord) {
        seal(rest.data(), size);
      } else {
        std::memcpy(gathered.data() + held, rest.data(), size);
        if ((held += size) == kRecord) seal(gathered.data(), std::exchange(held, 0));
      }
      rest = rest.subspan(size);
      total += size;
      if (held == 0 && outgoing_.size() >= kBatch && !flush()) return total;
    }
  }
  if (held != 0) seal(gathered.data(), held);
  flush();
  return total;
}

std::size_t TlsStream::read(std::span<const iovec> spans) {
  if (!has_unread() && !fill()) return 0;
  if (!is_established_) shake_hands();
  if (!is_established_) return 0;
  std::size_t total = 0;
  for (const iovec& span : spans) {
    for (std::span rest(static_cast<std::byte*>(span.iov_base), span.iov_len); !rest.empty();) {
      if (!has_unread()) return total;
      is_starved_ = false;
      std::size_t size = 0;
      if (SSL_read_ex(session_.get(), rest.data(), rest.size(), &size) != 1 && !is_starved_) fail();
      rest = rest.subspan(size);
      total += size;
    }
  }
  return total;
}

bool TlsStream::flush() {
  if (outgoing_.empty()) return true;
  const iovec rest{outgoing_.data() + sent_, outgoing_.size() - sent_};
  const std::size_t size = socket_.write({&rest, 1});
  traffic_.sent += size;
  sent_ += size;
  if (size != rest.iov_len) return false;
  outgoing_.clear();
  sent_ = 0;
  return true;
}

void TlsStream::trim() {
  if (outgoing_.empty()) outgoing_ = {};
  if (unread_.empty()) incoming_ = {};
}

bool TlsStream::has_unread() const noexcept { return !unread_.empty() || SSL_pending(session_.get()) != 0; }

void TlsStream::shake_hands() {
  is_starved_ = false;
  const bool is_done = SSL_do_handshake(session_.get()) == 1;
  if (!is_done && !is_starved_) fail();
  if (is_done && SSL_session_reused(session_.get()) != 1) throw Error("TLS: the peer did not use the key");
  is_established_ = is_done;
  flush();
}

void TlsStream::seal(const std::byte* data, std::size_t size) {
  if (++records_under_key_ == kRecordsPerKey) {
    records_under_key_ = 0;
    if (SSL_key_update(session_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) != 1) fail();
  }
  std::size_t written = 0;
  if (SSL_write_ex(session_.get(), data, size, &written) != 1) fail();
}

// The buffer grows with the traffic, so that a quiet connection keeps little.
bool TlsStream::fill() {
  if (std::exchange(wants_larger_reads_, false) || incoming_.size() < kFirstRead)
    incoming_ = Buffer::allocate(std::clamp(4 * incoming_.size(), kFirstRead, kBatch));
  const iovec room{incoming_.data(), incoming_.size()};
  const std::size_t size = socket_.read({&room, 1});
  unread_ = incoming_.bytes().first(size);
  wants_larger_reads_ = is_established_ && size == room.iov_len && size < kBatch;
  traffic_.received += size;
  return size != 0;
}

void TlsStream::fail() {
  const unsigned long error = ERR_peek_last_error();
  ERR_clear_error();
  try {
    flush();
  } catch (const PeerLostError&) {
    // The alert only tells the peer why.
  }
  if (!is_established_ && means_wrong_key(ERR_GET_REASON(error))) throw WrongKey("TLS: the keys differ");
  const char* reason = ERR_reason_error_string(error);
  throw PeerLostError(fmt::format("TLS: {}", reason != nullptr ? reason : "the peer closed the connection"));
}

}  // namespace tensorcall::transport
