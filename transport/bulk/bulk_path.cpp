#include "transport/bulk/bulk_path.h"

#include <algorithm>

namespace tensorcall::transport {
namespace {

class BulkConnection final : public Connection {
 public:
  BulkConnection(std::unique_ptr<Connection> connection, BulkRoute route) noexcept
      : route_(std::move(route)), wire_(std::move(connection), route_.first_ticket) {}

  bool send(Frame& frame, bool more) override {
    return route_.takes(frame) ? path().send(frame, more) : wire_->send(frame, more);
  }
  bool flush(std::vector<Frame>& finished) override {
    return path_ ? path_->flush(finished) : wire_->flush(finished);
  }

  Step receive(Frame& frame, const Intake& intake) override {
    if (path_ && path_->take_arrived(frame)) return Step::frame;
    const Step step = path_ ? path_->read(frame, intake) : wire_->receive(frame, intake);
    if (step != Step::frame || !route_.is_note(frame)) return step;
    path().on_note(std::exchange(frame, {}), intake);
    return path_->take_arrived(frame) ? Step::frame : Step::progress;
  }

  void detach(std::uint64_t ticket) override {
    if (!is_on_path(ticket)) return wire_->detach(ticket);
    while (!path_->detach_some(ticket)) {
    }
  }
  bool detach_some(std::uint64_t ticket) override {
    return is_on_path(ticket) ? path_->detach_some(ticket) : wire_->detach_some(ticket);
  }
  bool cancel(std::uint64_t ticket, std::vector<Frame>& finished) override {
    return is_on_path(ticket) ? path_->cancel(ticket, finished) : wire_->cancel(ticket, finished);
  }

  Wakeup arm(const Waker& waker) override { return path_ ? path_->arm(waker) : wire_->arm(waker); }
  Wakeup disarm() override { return wire_->disarm(); }
  WakeWord wake_word() override { return wire_->wake_word(); }
  void on_ready() override { wire_->on_ready(); }
  void on_trusted() noexcept override { wire_->on_trusted(); }
  void trim() override {
    wire_->trim();
    if (path_) path_->trim();
  }
  void halt() noexcept override {
    if (path_) path_->halt();
    wire_->halt();
  }

  Allocator send_allocator() override { return wire_->send_allocator(); }
  Traffic traffic() const override {
    const Traffic own = wire_->traffic();
    const Traffic beside = path_ ? path_->traffic() : Traffic();
    return {own.sent + beside.sent, own.received + beside.received};
  }
  std::vector<std::string> lanes() const override {
    std::vector<std::string> names = wire_->lanes();
    if (path_) std::ranges::move(path_->lanes(), std::back_inserter(names));
    return names;
  }
  std::string local_host() const override { return wire_->local_host(); }
  std::string remote_host() const override { return wire_->remote_host(); }

 private:
  BulkPath& path() {
    if (!path_) path_ = route_.open(wire_);
    return *path_;
  }
  bool is_on_path(std::uint64_t ticket) const { return path_ && path_->holds(ticket); }

  const BulkRoute route_;
  // Outlives the wire, whose notes may refer to the memory of the frames that it holds.
  std::unique_ptr<BulkPath> path_;
  Wire wire_;
};

}  // namespace

std::unique_ptr<Connection> with_bulk_path(std::unique_ptr<Connection> connection, BulkRoute route) {
  return std::make_unique<BulkConnection>(std::move(connection), std::move(route));
}

}  // namespace tensorcall::transport
