#include "gateway/session.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <csignal>
#include <cstring>

#include <fmt/core.h>
#include <openssl/crypto.h>

#include "agents/config/validate_options.h"

namespace tensorcall::gateway {
namespace {

using namespace std::chrono_literals;
namespace thrift = apache::thrift;

constexpr std::int32_t kMostConnections = 256;
// All that a stranger can make the gateway hold, and for how long.
constexpr std::uint32_t kLargestBeforeLogin = 4096;
constexpr Duration kTimeToLogIn = 5s;
// For each piece of a frame, either way.
constexpr std::size_t kPiece = 256 << 10;
constexpr Duration kTimeForPiece = 60s;
constexpr Duration kTimeForRefusedPiece = 1s;

// With room for the frame's length.
std::shared_ptr<MemoryBuffer> empty_reply() {
  auto reply = std::make_shared<MemoryBuffer>(unlimited_messages());
  const std::array<std::uint8_t, 4> length{};
  reply->write(length.data(), length.size());
  return reply;
}

std::string describe_malformed(const thrift::TException& error) {
  using Problem = thrift::protocol::TProtocolException;
  const auto* problem = dynamic_cast<const Problem*>(&error);
  if (problem == nullptr || problem->getType() == Problem::SIZE_LIMIT)
    return "it claims more bytes than its frame has";
  if (problem->getType() == Problem::DEPTH_LIMIT)
    return fmt::format("values are nested more than {} deep", kDeepestValue);
  return error.what();
}

}  // namespace

Session::Session(SessionContext& context, core::Descriptor socket)
    : context_(context),
      socket_(std::move(socket)),
      stream_(stream_over(socket_, context.tls)),
      deadline_(core::after(kTimeToLogIn)),
      thread_([this] { run(); }) {}

Session::~Session() {
  hang_up();
  thread_.join();
}

void Session::hang_up() noexcept { ::shutdown(socket_.get(), SHUT_RDWR); }

bool Session::has_hung_up() const noexcept {
  pollfd watched{socket_.get(), POLLRDHUP, 0};
  return ::poll(&watched, 1, 0) == 1;
}

void Session::login(const std::string& secret) {
  const std::string_view shown = agents::trimmed(secret);
  const std::string& own = context_.options.secret;
  is_turned_away_ = shown.size() != own.size() || CRYPTO_memcmp(shown.data(), own.data(), own.size()) != 0;
  if (is_turned_away_) throw gateway_error(ErrorKind::UNAUTHENTICATED, "that is not the gateway's secret");
  is_turned_away_ = !has_logged_in_.exchange(true) && ++context_.connections > kMostConnections;
  if (is_turned_away_)
    throw gateway_error(ErrorKind::UNAVAILABLE,
                        fmt::format("the gateway has its limit of {} connections", kMostConnections));
}

void Session::call(idl::Value& result, const std::string& name, const std::vector<idl::Value>& positional,
                   const std::map<std::string, idl::Value>& keywords, double timeout) {
  require_login();
  context_.exports.call({name, positional, keywords, timeout, [this] { return has_hung_up(); }}, result);
}

void Session::list_functions(std::vector<std::string>& names) {
  require_login();
  names = context_.exports.served();
}

void Session::statistics(idl::Statistics& all) {
  require_login();
  all = context_.exports.statistics();
  all.connections = context_.connections;
  all.bytes_sent = context_.bytes_sent;
  all.bytes_received = context_.bytes_received;
}

void Session::require_login() const {
  if (!has_logged_in_)
    throw gateway_error(ErrorKind::UNAUTHENTICATED, "call login first, with the gateway's secret");
}

void Session::run() noexcept {
  ::pthread_setname_np(::pthread_self(), "tc-gateway");
  sigset_t all;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
  try {
    while (serve_frame() && !is_turned_away_) {
    }
  } catch (const std::exception&) {
    // The client has gone, or has sent what has no name and number to answer to.
  }
  if (has_logged_in_) --context_.connections;
  hang_up();
  has_ended_ = true;
}

// Returns false if the stream is out of step.
bool Session::serve_frame() {
  std::array<std::uint8_t, 256> start{};
  allow(kNoTimeout);
  stream_->readAll(start.data(), 1);
  read(std::span(start).subspan(1, 3));
  ++context_.bytes_received;
  if (is_dialect(start[0])) {
    allow(kTimeForRefusedPiece);
    const std::size_t size = 4 + stream_->read(start.data() + 4, start.size() - 4);
    refuse(std::span(start).first(size), gateway_error(ErrorKind::BAD_REQUEST, "use the framed transport"),
           false);
    return false;
  }
  std::uint32_t size = 0;
  std::memcpy(&size, start.data(), sizeof size);
  size = ntohl(size);
  if (size == 0 || start[0] > 127) return false;
  if (size > (has_logged_in_ ? context_.options.max_message_bytes : kLargestBeforeLogin)) {
    refuse_large(size);
    return true;
  }
  const Buffer frame = Buffer::allocate(size);
  const std::span request(reinterpret_cast<std::uint8_t*>(frame.data()), size);
  read(request);
  if (!is_dialect(request.front())) return false;
  allow(kNoTimeout);
  answer(request);
  return true;
}

void Session::answer(std::span<std::uint8_t> request) {
  const auto reply = empty_reply();
  try {
    const std::shared_ptr<idl::GatewayIf> handler(std::shared_ptr<void>(),
                                                  static_cast<idl::GatewayIf*>(this));
    if (!idl::GatewayProcessor(handler).process(reader_of(request),
                                                writer_to(reply, Dialect{request.front()}), nullptr))
      throw Error("that is no call");
  } catch (const thrift::TException& error) {
    return refuse(request, gateway_error(ErrorKind::BAD_REQUEST,
                                         "the request is refused: " + describe_malformed(error)));
  }
  const std::uint64_t most = context_.options.max_message_bytes;
  if (reply->available_read() - 4 <= most) return write(*reply, true);
  refuse(request,
         gateway_error(ErrorKind::BAD_RESULT,
                       fmt::format("the result is larger than the gateway's max_message_bytes, {}", most),
                       true));
}

// A client reads only once it has written all, so the rest is taken and dropped.
void Session::refuse_large(std::uint32_t size) {
  std::vector<std::uint8_t> piece(kLargestBeforeLogin);
  const auto take_some = [&] {
    allow(kTimeForRefusedPiece);
    const std::uint32_t count = stream_->read(piece.data(), std::min<std::uint32_t>(piece.size(), size));
    if (count == 0) throw PeerLostError("the client has gone");
    size -= count;
    return count;
  };
  const idl::GatewayError error =
      has_logged_in_
          ? gateway_error(ErrorKind::BAD_REQUEST,
                          fmt::format("the request has {} bytes, and the gateway's max_message_bytes is {}",
                                      size, context_.options.max_message_bytes))
          : gateway_error(ErrorKind::UNAUTHENTICATED, "call login first, with the gateway's secret");
  const std::span start(piece.data(), take_some());
  if (!is_dialect(start.front())) throw Error("that is not Thrift");
  refuse(start, error);
  if (has_logged_in_) piece.resize(kPiece);
  while (size != 0) take_some();
}

// Every method declares the error as its field 1, so any method's result serves for all.
void Session::refuse(std::span<std::uint8_t> request, const idl::GatewayError& error, bool is_framed) {
  std::string method;
  thrift::protocol::TMessageType type{};
  std::int32_t number = 0;
  reader_of(request)->readMessageBegin(method, type, number);
  idl::Gateway_login_result result;
  result.failure = error;
  result.__isset.failure = true;
  const auto reply = empty_reply();
  const Protocol writer = writer_to(reply, Dialect{request.front()});
  writer->writeMessageBegin(method, thrift::protocol::T_REPLY, number);
  result.write(writer.get());
  writer->writeMessageEnd();
  write(*reply, is_framed);
}

// Before the login, the deadline only comes closer.
void Session::allow(Duration time) noexcept {
  deadline_ = has_logged_in_ ? core::after(time) : std::min(deadline_.load(), core::after(time));
}

void Session::read(std::span<std::uint8_t> bytes) {
  for (std::size_t done = 0; done < bytes.size(); done += kPiece) {
    allow(kTimeForPiece);
    context_.bytes_received += stream_->readAll(bytes.data() + done, std::min(kPiece, bytes.size() - done));
  }
}

void Session::write(MemoryBuffer& reply, bool is_framed) {
  std::uint8_t* bytes = nullptr;
  std::uint32_t size = 0;
  reply.getBuffer(&bytes, &size);
  const std::uint32_t length = htonl(size - 4);
  std::memcpy(bytes, &length, sizeof length);
  context_.bytes_sent += size;
  for (std::size_t done = is_framed ? 0 : 4; done < size; done += kPiece) {
    allow(kTimeForPiece);
    stream_->write(bytes + done, std::min<std::size_t>(kPiece, size - done));
  }
  stream_->flush();
}

}  // namespace tensorcall::gateway
