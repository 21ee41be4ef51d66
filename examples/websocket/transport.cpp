#include "transport.h"

#include <algorithm>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <future>
#include <map>
#include <utility>

#include <tensorcall/error.h>

#include "socket.h"

namespace websocket {
namespace {

namespace tc = tensorcall;
namespace http = beast::http;
using asio::awaitable;
using asio::use_awaitable;
using Tcp = asio::ip::tcp;

constexpr std::chrono::seconds kTimeToOpen{20};

struct Url {
  Url(std::string_view text, const std::string& scheme) {
    const auto is_odd = [](unsigned char each) {
      return each <= ' ' || each > '~' || each == '@' || each == '?';
    };
    if (!text.starts_with(scheme) || text.size() == scheme.size() || std::ranges::any_of(text, is_odd))
      throw tc::UsageError("'" + std::string(text) + "' is not of the form " + scheme + "HOST[:PORT][/PATH]");
    text.remove_prefix(scheme.size());
    const std::string_view place = text.substr(0, text.find('/'));
    path = text.substr(place.size());
    if (!path.ends_with('/')) path += '/';
    const std::size_t colon = place.ends_with(']') ? place.npos : place.rfind(':');
    host = place.substr(0, colon);
    port = colon == place.npos ? "80" : place.substr(colon + 1);
    authority = host + ":" + port;
    std::erase_if(host, [](char each) { return each == '[' || each == ']'; });
  }

  std::string host, port, authority, path;
};

// The listeners, by path. The lock is held during a callback, so that none runs after its listener is gone.
struct Doors {
  std::mutex mutex;
  std::map<std::string, tc::Transport::OnAccept> open;
  std::uint16_t last_number = 0;
};

class Door final : public tc::Listener {
 public:
  Door(std::shared_ptr<Doors> doors, std::uint16_t number, tc::Transport::OnAccept on_accept)
      : doors_(std::move(doors)) {
    const std::lock_guard lock(doors_->mutex);
    number_ = number != 0 ? number : ++doors_->last_number;
    if (!doors_->open.emplace(std::to_string(number_), std::move(on_accept)).second)
      throw tc::Error("that path is taken");
  }
  ~Door() override {
    const std::lock_guard lock(doors_->mutex);
    doors_->open.erase(std::to_string(number_));
  }

  // Clients know the server by their own URL, so the host means nothing.
  tc::Endpoint endpoint() const override { return {"websocket", number_}; }

 private:
  const std::shared_ptr<Doors> doors_;
  std::uint16_t number_;
};

awaitable<void> greet(Tcp::socket accepted, std::shared_ptr<Doors> doors) {
  const auto socket = std::make_shared<Socket>(beast::tcp_stream(std::move(accepted)));
  beast::tcp_stream& tcp = socket->stream().next_layer();
  tcp.expires_after(kTimeToOpen);
  beast::flat_buffer buffer;
  http::request<http::empty_body> request;
  co_await http::async_read(tcp, buffer, request, use_awaitable);
  const std::string name(request.target().substr(request.target().rfind('/') + 1));
  const auto is_open = [&] {
    const std::lock_guard lock(doors->mutex);
    return doors->open.contains(name);
  };
  if (!is_open()) {
    const std::string_view refusal =
        "HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
    co_await asio::async_write(tcp, asio::buffer(refusal.data(), refusal.size()), use_awaitable);
    co_return;
  }
  co_await socket->stream().async_accept(request, use_awaitable);
  const std::lock_guard lock(doors->mutex);
  if (const auto door = doors->open.find(name); door != doors->open.end()) door->second(socket->start());
}

awaitable<void> accept_all(Tcp::acceptor& acceptor, std::shared_ptr<Doors> doors) {
  asio::steady_timer pause(acceptor.get_executor());
  while (acceptor.is_open()) {
    beast::error_code error;
    Tcp::socket accepted = co_await acceptor.async_accept(asio::redirect_error(use_awaitable, error));
    if (!error) {
      asio::co_spawn(acceptor.get_executor(), greet(std::move(accepted), doors), asio::detached);
    } else if (acceptor.is_open()) {
      // For descriptors to come free.
      pause.expires_after(std::chrono::milliseconds(100));
      co_await pause.async_wait(use_awaitable);
    }
  }
}

void require_status(const http::response_header<>& response, http::status wanted, const std::string& who) {
  if (response.result() != wanted)
    throw tc::Error(who + " answers with HTTP " + std::to_string(response.result_int()));
}

awaitable<void> tunnel(beast::tcp_stream& tcp, std::string authority) {
  const std::string request = "CONNECT " + authority + " HTTP/1.1\r\nHost: " + authority + "\r\n\r\n";
  co_await asio::async_write(tcp, asio::buffer(request), use_awaitable);
  beast::flat_buffer buffer;
  http::response_parser<http::empty_body> response;
  response.skip(true);
  co_await http::async_read(tcp, buffer, response, use_awaitable);
  require_status(response.get(), http::status::ok, "the proxy");
}

awaitable<void> dial(std::shared_ptr<Socket> socket, Url server, std::optional<Url> proxy) {
  beast::tcp_stream& tcp = socket->stream().next_layer();
  const Url& first = proxy ? *proxy : server;
  Tcp::resolver resolver(tcp.get_executor());
  const auto addresses = co_await resolver.async_resolve(first.host, first.port, use_awaitable);
  tcp.expires_after(kTimeToOpen);
  co_await tcp.async_connect(addresses, use_awaitable);
  if (proxy) co_await tunnel(tcp, server.authority);
  beast::websocket::response_type response;
  beast::error_code error;
  co_await socket->stream().async_handshake(response, server.authority, server.path,
                                            asio::redirect_error(use_awaitable, error));
  if (error == beast::websocket::error::upgrade_declined)
    require_status(response, http::status::switching_protocols, "the server, or a proxy before it,");
  if (error) throw beast::system_error(error);
}

class WebSocketTransport final : public tc::Transport {
 public:
  explicit WebSocketTransport(const Settings& settings) {
    if (!settings.proxy.empty()) proxy_.emplace(settings.proxy, "http://");
    if (!settings.url.empty() || !settings.port) server_.emplace(settings.url, "ws://");
    if (settings.port) open_port(settings.host, *settings.port);
    running_ = std::async(std::launch::async, [this] { io_.run(); });
  }

  ~WebSocketTransport() override {
    asio::post(io_, [this] { acceptor_.close(); });
    work_.reset();
    running_.wait_for(kLinger);
    io_.stop();
    running_.wait();
  }

  std::string name() const override { return "websocket"; }

  std::unique_ptr<tc::Listener> listen(const tc::Endpoint& where, OnAccept on_accept) override {
    return doors_ ? std::make_unique<Door>(doors_, where.port, std::move(on_accept)) : nullptr;
  }

  void connect(const tc::Endpoint& where, OnConnect on_connect) override {
    Url url = *server_;
    url.path += std::to_string(where.port);
    const auto socket = std::make_shared<Socket>(beast::tcp_stream(io_));
    asio::co_spawn(
        io_, dial(socket, url, proxy_), [socket, url, on_connect](const std::exception_ptr& failure) {
          try {
            if (failure) std::rethrow_exception(failure);
          } catch (const std::exception& error) {
            return on_connect(nullptr, "cannot open ws://" + url.authority + url.path + ": " + error.what());
          }
          on_connect(socket->start(), {});
        });
  }

 private:
  void open_port(const std::string& host, std::uint16_t port) {
    try {
      acceptor_ = Tcp::acceptor(io_, {asio::ip::make_address(host), port});
    } catch (const beast::system_error& error) {
      throw tc::Error("cannot listen on " + host + " port " + std::to_string(port) + ": " + error.what());
    }
    if (!server_)
      server_.emplace("ws://" + host + ":" + std::to_string(acceptor_.local_endpoint().port()), "ws://");
    doors_ = std::make_shared<Doors>();
    asio::co_spawn(io_, accept_all(acceptor_, doors_), asio::detached);
  }

  std::optional<Url> server_;
  std::optional<Url> proxy_;
  // Null on a client.
  std::shared_ptr<Doors> doors_;
  asio::io_context io_{1};
  asio::executor_work_guard<asio::io_context::executor_type> work_{io_.get_executor()};
  Tcp::acceptor acceptor_{io_};
  std::future<void> running_;
};

}  // namespace

std::shared_ptr<tensorcall::Transport> make_transport(const Settings& settings) {
  return std::make_shared<WebSocketTransport>(settings);
}

}  // namespace websocket
