// Frames over a connected TCP socket.
#pragma once

#include <tensorcall/transport.h>

#include "core/system.h"
#include "transport/stream/frame_reader.h"
#include "transport/stream/frame_writer.h"

namespace tensorcall::transport {

class TcpConnection final : public Connection, private ByteStream {
 public:
  // `socket` is non-blocking.
  explicit TcpConnection(core::Descriptor socket);

  bool send(Frame& frame, bool more) override { return writer_.send(frame, more); }
  bool flush(std::vector<Frame>& finished) override { return writer_.flush(finished); }
  Step receive(Frame& frame, const Intake& intake) override { return reader_.receive(frame, intake); }
  void detach(std::uint64_t ticket) override { writer_.detach(ticket); }
  bool cancel(std::uint64_t ticket, std::vector<Frame>& finished) override {
    return writer_.cancel(ticket, finished);
  }
  Wakeup arm(const Waker& waker) override;
  void trim() override { writer_.trim(); }
  Traffic traffic() const override { return {writer_.bytes_written(), reader_.bytes_read()}; }
  std::string local_host() const override;
  std::string remote_host() const override;

 private:
  std::size_t write(std::span<const iovec> spans) override;
  std::size_t read(std::span<const iovec> spans) override;

  core::Descriptor socket_;
  FrameWriter writer_{*this};
  FrameReader reader_{*this};
};

}  // namespace tensorcall::transport
