// A connected TCP socket as a stream of bytes. Calls must not overlap.
#pragma once

#include <string>

#include "core/os/system.h"
#include "transport/stream/byte_stream.h"
#include "transport/tcp/packed_spans.h"

namespace tensorcall::transport {

class TcpSocket final : public ByteStream {
 public:
  // `socket` is non-blocking.
  explicit TcpSocket(core::Descriptor socket);
  TcpSocket(TcpSocket&&) noexcept = default;

  std::size_t write(std::span<const iovec> spans) override;
  std::size_t read(std::span<const iovec> spans) override;

  // Whether a read has emptied it since `on_ready`.
  bool is_drained() const noexcept { return is_drained_; }
  void on_ready() noexcept { is_drained_ = false; }
  void trim() noexcept { packed_ = {}; }
  int descriptor() const noexcept { return socket_.get(); }
  // Empty for a loopback address.
  std::string local_host() const;
  std::string remote_host() const;

 private:
  [[gnu::noinline]] ssize_t read_ranges(std::span<const iovec> spans);

  core::Descriptor socket_;
  bool is_drained_ = false;
  PackedSpans packed_;
};

}  // namespace tensorcall::transport
