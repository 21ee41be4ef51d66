// The TLS connection against OpenSSL peers that are set up otherwise, and against a slow network.

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <openssl/hmac.h>
#include <openssl/ssl.h>

#include "tests/security/wire.h"
#include "transport/tcp/tls_connection.h"

namespace tensorcall::test {
namespace {

using transport::FreeTls;
using transport::TlsConnection;
using transport::TlsRole;
using Step = Connection::Step;

constexpr std::string_view kSecret = "secret";

std::array<Socket, 2> connected_sockets() {
  const Socket listener = Socket::listen();
  return {Socket::dial(listener.port()), listener.accept()};
}

std::unique_ptr<TlsConnection> secure(Socket socket, TlsRole role) {
  ::fcntl(socket.get(), F_SETFL, O_NONBLOCK);
  return std::make_unique<TlsConnection>(transport::TcpConnection(socket.release()),
                                         std::make_shared<transport::TlsKey>(kSecret), role);
}

Step step(Connection& connection) {
  std::vector<Frame> finished;
  connection.flush(finished);
  Frame frame;
  return connection.receive(frame, {});
}

void send_head(Connection& connection, std::size_t size) {
  Frame frame;
  frame.head.append(std::vector<std::byte>(size));
  connection.send(frame, false);
}

// OpenSSL as another program might use it. It writes to memory, where it meets no SIGPIPE.
class Foreign {
 public:
  Foreign() : context_(SSL_CTX_new(TLS_method())) {}

  SSL_CTX* context() const { return context_.get(); }
  SSL* session() const { return session_.get(); }

  void show_certificate() const {
    const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(EVP_EC_gen("P-256"), EVP_PKEY_free);
    const std::unique_ptr<X509, decltype(&X509_free)> certificate(X509_new(), X509_free);
    X509_gmtime_adj(X509_getm_notBefore(certificate.get()), 0);
    X509_gmtime_adj(X509_getm_notAfter(certificate.get()), 3600);
    X509_set_pubkey(certificate.get(), key.get());
    X509_sign(certificate.get(), key.get(), EVP_sha256());
    ASSERT_EQ(SSL_CTX_use_cert_and_key(context(), certificate.get(), key.get(), nullptr, 1), 1);
  }

  // As docs/security.md describes it.
  void offer_the_key() const {
    SSL_CTX_set_psk_client_callback(
        context(), [](SSL*, const char*, char* identity, unsigned, unsigned char* key, unsigned) {
          const std::string_view label = "tensorcall tls key";
          std::ranges::copy("tensorcall", identity);
          unsigned size = 0;
          HMAC(EVP_sha256(), kSecret.data(), kSecret.size(),
               reinterpret_cast<const unsigned char*>(label.data()), label.size(), key, &size);
          return size;
        });
  }

  // Returns our end once it is established. Throws what that throws.
  std::unique_ptr<TlsConnection> meet(TlsRole our_role) {
    auto [ours, its] = connected_sockets();
    socket_ = std::move(its);
    session_.reset(SSL_new(context()));
    SSL_set_bio(session(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
    our_role == TlsRole::client ? SSL_set_accept_state(session()) : SSL_set_connect_state(session());
    auto connection = secure(std::move(ours), our_role);
    EXPECT_TRUE(eventually([&] { return read(), step(*connection), connection->is_established(); }));
    return connection;
  }

  // Returns whether there was any data.
  bool read() const {
    std::array<char, 8192> bytes{};
    const ssize_t size = ::recv(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
    if (size > 0) BIO_write(SSL_get_rbio(session()), bytes.data(), size);
    const bool has_data = SSL_read(session(), bytes.data(), bytes.size()) > 0;
    const int written = BIO_read(SSL_get_wbio(session()), bytes.data(), bytes.size());
    if (written > 0) socket_.send({bytes.data(), static_cast<std::size_t>(written)});
    return has_data;
  }

 private:
  const std::unique_ptr<SSL_CTX, FreeTls> context_;
  std::unique_ptr<SSL, FreeTls> session_;
  Socket socket_;
};

TEST(TlsPeer, WithTheKeyGetsTls13WithAKeyExchangeAndNoTicket) {
  Foreign client;
  client.offer_the_key();
  SSL_CTX_set_options(client.context(), SSL_OP_ALLOW_NO_DHE_KEX);
  const auto server = client.meet(TlsRole::server);
  send_head(*server, 1);
  ASSERT_TRUE(eventually([&] { return client.read(); }));
  EXPECT_EQ(SSL_version(client.session()), TLS1_3_VERSION);
  EXPECT_STREQ(SSL_get_cipher(client.session()), "TLS_AES_128_GCM_SHA256");
  EVP_PKEY* ephemeral = nullptr;
  EXPECT_EQ(SSL_get_peer_tmp_key(client.session(), &ephemeral), 1);
  EVP_PKEY_free(ephemeral);
  EXPECT_EQ(SSL_SESSION_has_ticket(SSL_get_session(client.session())), 0);
}

TEST(TlsPeer, WithACertificateInPlaceOfTheKeyIsRefused) {
  for (const TlsRole role : {TlsRole::client, TlsRole::server}) {
    Foreign peer;
    peer.show_certificate();
    EXPECT_FAILS(PeerLostError,
                 role == TlsRole::client ? "certificate verify failed" : "TLS: ", peer.meet(role));
  }
}

TEST(TlsPeer, WithTheKeyAndAnOlderVersionIsRefused) {
  Foreign client;
  client.offer_the_key();
  SSL_CTX_set_max_proto_version(client.context(), TLS1_2_VERSION);
  EXPECT_FAILS(PeerLostError, "unsupported protocol", client.meet(TlsRole::server));
}

TEST(TlsConnection, CountsEachByteOfARecordAsProgress) {
  auto near = connected_sockets();
  auto far = connected_sockets();
  const int to_receiver = far[0].get();
  std::promise<std::string> held_back;
  const Relay relay(std::move(near[1]), std::move(far[0]), [&](Relay::From, std::size_t, std::string& bytes) {
    if (bytes.size() > 3000) held_back.set_value(std::exchange(bytes, {}));
  });
  const auto sender = secure(std::move(near[0]), TlsRole::client);
  const auto receiver = secure(std::move(far[1]), TlsRole::server);
  ASSERT_TRUE(eventually([&] { return step(*sender), step(*receiver), receiver->is_established(); }));

  send_head(*sender, 3000);
  const std::string record = held_back.get_future().get();
  for (std::size_t i = 0; i < record.size(); ++i) {
    ASSERT_EQ(step(*receiver), Step::idle);
    ::send(to_receiver, &record[i], 1, MSG_NOSIGNAL);
    pollfd watch{receiver->arm({}).descriptor, POLLIN};
    ASSERT_EQ(::poll(&watch, 1, kWaitLimit / 1ms), 1);
    ASSERT_EQ(step(*receiver), i + 1 == record.size() ? Step::frame : Step::progress) << i;
  }
}

TEST(TlsConnection, ChangesItsKeyLongBeforeTheCipherWearsOut) {
  Foreign client;
  client.offer_the_key();
  int updates = 0;
  SSL_CTX_set_msg_callback_arg(client.context(), &updates);
  SSL_CTX_set_msg_callback(
      client.context(), [](int, int, int type, const void* message, std::size_t, SSL*, void* count) {
        if (type == SSL3_RT_HANDSHAKE && *static_cast<const char*>(message) == SSL3_MT_KEY_UPDATE)
          ++*static_cast<int*>(count);
      });
  const auto server = client.meet(TlsRole::server);
  for (int records = 0; records < 70'000; ++records) {
    send_head(*server, 1);
    ASSERT_TRUE(eventually([&] { return client.read(); }));
  }
  EXPECT_EQ(updates, 1);
}

}  // namespace
}  // namespace tensorcall::test
