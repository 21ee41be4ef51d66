#include "agents/monitoring/metrics_server.h"

#include <pthread.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <vector>

#include <fmt/core.h>

#include "transport/tcp/tcp_transport.h"

namespace tensorcall::agents {
namespace {

constexpr std::size_t kLongestHttpRequest = 8 << 10;
// What follows a request is read and ignored up to here: closing with unread bytes would reset the
// connection, and the client might lose its response.
constexpr std::size_t kMostHttpBytes = 256 << 10;
constexpr std::size_t kMostUnsentResponses = 8;
constexpr int kHttpSendBuffer = 64 << 10;
// For a whole exchange. Prometheus's default scrape_timeout is 10 s.
constexpr Duration kHttpTimeout = std::chrono::seconds(30);

std::string http_response(std::string_view status, std::string_view body, bool is_head = false) {
  return fmt::format(
      "HTTP/1.1 {}\r\nContent-Type: text/plain; {}charset=utf-8\r\nContent-Length: {}\r\n"
      "X-Content-Type-Options: nosniff\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
      status, status.starts_with("200") ? "version=0.0.4; " : "", body.size(), is_head ? "" : body);
}

// Removes it, and the space after it, from the line.
std::string_view take_word(std::string_view& line) {
  const std::string_view word = line.substr(0, line.find(' '));
  line.remove_prefix(std::min(word.size() + 1, line.size()));
  return word;
}

}  // namespace

MetricsServer::MetricsServer(const Endpoint& where, std::function<std::string()> make_page)
    : make_page_(std::move(make_page)),
      listener_(transport::listen_for_sockets(loop_, where, std::bind_front(&MetricsServer::accept, this))) {
  loop_.post([] { ::pthread_setname_np(::pthread_self(), "tc-metrics"); });
}

MetricsServer::~MetricsServer() = default;

// The oldest makes room, so clients that hold their connections open cannot keep Prometheus out.
void MetricsServer::accept(core::Descriptor socket) {
  if (clients_.size() >= transport::most_unproved_connections()) drop(clients_.begin()->first);
  ::setsockopt(socket.get(), SOL_SOCKET, SO_SNDBUF, &kHttpSendBuffer, sizeof kHttpSendBuffer);
  const std::uint64_t id = ++last_id_;
  clients_[id] = {.socket = std::move(socket),
                  .deadline = loop_.after(kHttpTimeout, [this, id] { drop(id); })};
  expect(id, core::EventLoop::Event::readable);
}

void MetricsServer::expect(std::uint64_t id, core::EventLoop::Event event) {
  Client& client = clients_.at(id);
  loop_.cancel(client.watch);
  client.watch = loop_.watch(client.socket.get(), event, [this, id, event] {
    try {
      event == core::EventLoop::Event::readable ? receive(id) : send(id);
    } catch (const std::exception&) {
      // Memory has run out. Prometheus records the scrape as failed.
      drop(id);
    }
  });
}

void MetricsServer::receive(std::uint64_t id) {
  Client& client = clients_.at(id);
  std::array<char, 4096> bytes{};
  const ssize_t count = ::recv(client.socket.get(), bytes.data(), bytes.size(), 0);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (count <= 0) return drop(id);
  client.received += count;
  if (client.received > kMostHttpBytes) return drop(id);
  if (client.is_answered) return;
  const std::string& request = client.request.append(bytes.data(), count);
  if (std::min(request.find("\n\r\n"), request.find("\n\n")) < kLongestHttpRequest)
    return respond(id, response_to(request));
  if (request.size() > kLongestHttpRequest)
    respond(id, http_response("431 Request Header Fields Too Large", "A request may have 8 KiB.\n"));
}

std::string MetricsServer::response_to(std::string_view request) const {
  std::string_view line = request.substr(0, request.find_first_of("\r\n"));
  const std::string_view method = take_word(line);
  const std::string_view target = take_word(line);
  if (line != "HTTP/1.0" && line != "HTTP/1.1")
    return http_response("400 Bad Request", "This port speaks plain HTTP/1.1.\n");
  const bool is_head = method == "HEAD";
  if (method != "GET" && !is_head) return http_response("405 Method Not Allowed", "Use GET /metrics.\n");
  if (target.substr(0, target.find('?')) != "/metrics")
    return http_response("404 Not Found", "The statistics are at /metrics.\n", is_head);
  return http_response("200 OK", make_page_(), is_head);
}

void MetricsServer::respond(std::uint64_t id, std::string response) {
  std::vector<std::uint64_t> slow_readers;
  for (const auto& [other, client] : clients_) {
    if (!client.response.empty()) slow_readers.push_back(other);
  }
  if (slow_readers.size() >= kMostUnsentResponses) drop(slow_readers.front());
  Client& client = clients_.at(id);
  client.is_answered = true;
  client.response = std::move(response);
  expect(id, core::EventLoop::Event::writable);
  send(id);
}

void MetricsServer::send(std::uint64_t id) {
  Client& client = clients_.at(id);
  const std::string_view rest = std::string_view(client.response).substr(client.sent);
  const ssize_t count = ::send(client.socket.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (count < 0) return drop(id);
  client.sent += count;
  if (client.sent != client.response.size()) return;
  // Assigning would keep the memory.
  std::string().swap(client.response);
  ::shutdown(client.socket.get(), SHUT_WR);
  expect(id, core::EventLoop::Event::readable);
}

void MetricsServer::drop(std::uint64_t id) {
  const auto client = clients_.extract(id);
  if (!client) return;
  loop_.cancel(client.mapped().watch);
  loop_.cancel(client.mapped().deadline);
}

}  // namespace tensorcall::agents
