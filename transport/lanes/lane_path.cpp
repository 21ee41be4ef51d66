#include "transport/lanes/lane_path.h"

#include <algorithm>
#include <map>

namespace tensorcall::transport::lanes {
namespace {

// From here on, spreading a frame repays the wake-ups of other threads.
constexpr std::uint64_t kWorthSpreading = std::uint64_t{2} << 20;
// And from here on if frames come faster than they leave.
constexpr std::uint64_t kWorthSpreadingInBurst = std::uint64_t{512} << 10;
// On one machine no flow is capped, and lanes only let more cores share the kernel's copies.
constexpr std::uint64_t kWorthSpreadingOnOneMachine = std::uint64_t{32} << 20;
// For how many calls of `trim` a connection that has ended waits for what is still on its lanes.
constexpr int kTrimsOfGrace = 2;

std::uint64_t bytes_in_buffers(const Frame& frame) noexcept { return frame.size() - frame.head.size(); }

// Its announcement must fit any limits that the frame fits.
bool may_be_spread(const Frame& frame) noexcept {
  const std::uint64_t bytes = bytes_in_buffers(frame);
  return bytes >= kWorthSpreadingInBurst && bytes >= sizeof(Message) + frame.parts.size() * sizeof bytes;
}

bool may_be_spread_on_one_machine(const Frame& frame) noexcept {
  return bytes_in_buffers(frame) >= kWorthSpreadingOnOneMachine && may_be_spread(frame);
}

class LanePath final : public BulkPath {
 public:
  LanePath(std::unique_ptr<Connection> wire, std::shared_ptr<LaneSet> lanes) noexcept
      : BulkPath(std::move(wire), std::uint64_t{1} << 61),
        lanes_(std::move(lanes)),
        exchange_(lanes_->exchange()) {}
  ~LanePath() override {
    wire_.close();
    lanes_->close();
  }

  bool send(Frame& frame, bool more) override {
    if (!may_be_spread(frame)) return wire_->send(frame, more);
    if (is_worth_spreading(bytes_in_buffers(frame))) {
      post(lanes_->open());
      if (!lanes_->is_refused()) {
        announce(frame);
        return false;
      }
    }
    is_wire_full_ = !wire_->send(frame, more);
    return !is_wire_full_;
  }

  bool flush(std::vector<Frame>& finished) override {
    if (exchange_.take_news()) on_news(finished);
    if (ending_) return false;
    const std::size_t before = finished.size();
    const bool moved = wire_.flush(finished);
    if (finished.size() != before) is_wire_full_ = false;
    if (needs_wire_) send_stripe_on_wire();
    return std::exchange(has_sent_, false) || moved;
  }

  Step receive(Frame& frame, const Intake& intake) override {
    if (whole_.empty()) {
      if (const Step step = read(frame, intake); step != Step::frame || !Message::starts(frame)) return step;
      on_note(std::exchange(frame, {}), intake);
      if (whole_.empty()) return Step::progress;
    }
    frame = std::move(whole_.front());
    whole_.erase(whole_.begin());
    return Step::frame;
  }

  // A peer that closes does not wait, so the end of its connection may overtake its last stripes.
  Step read(Frame& frame, const Intake& intake) {
    try {
      if (const Step step = ending_ ? Step::idle : wire_->receive(frame, intake); step != Step::idle)
        return step;
    } catch (const PeerLostError& error) {
      ending_ = has_told_failure_ ? exchange_.failure() : error.what();
    }
    if (ending_ && (exchange_.arrivals.empty() || !lanes_->has_any(Lane::State::parting))) {
      exchange_.arrivals.take_whole(whole_);
      if (whole_.empty()) throw PeerLostError(*ending_);
      return Step::progress;
    }
    return std::exchange(has_received_, false) ? Step::progress : Step::idle;
  }

  void on_note(Frame note, const Intake& intake) override {
    switch (const Message message = Message::of(note); message.type) {
      case Message::Type::frame:
        exchange_.arrivals.on_announcement(note, intake);
        return lanes_->wake();
      case Message::Type::abort:
        exchange_.arrivals.on_abort(message);
        return exchange_.arrivals.take_whole(whole_);
      case Message::Type::stripe:
        return land(message, note);
      case Message::Type::broken:
        throw PeerLostError("a lane of the connection has failed");
      default:
        require_sound(message.type <= Message::Type::offer);
        return post(lanes_->on_note(note));
    }
  }

  bool holds(std::uint64_t ticket) const override { return ids_.contains(ticket); }

  bool detach_held(std::uint64_t ticket) override {
    const std::uint64_t id = ids_.at(ticket);
    if (!exchange_.departures.copy_some(id)) return false;
    lanes_->detach(id);
    return true;
  }

  bool cancel_held(std::uint64_t ticket, std::vector<Frame>& finished) override {
    const std::uint64_t id = ids_.at(ticket);
    const std::uint64_t unsent = exchange_.departures.drop(id);
    lanes_->detach(id);
    if (unsent == 0) return false;
    const Message abort{.type = Message::Type::abort, .id = id, .size = unsent};
    if (const auto announcement = announcements_.find(id); announcement == announcements_.end()) {
      post(abort.to_frame());
    } else if (wire_.cancel(announcement->second.ticket)) {
      announcements_.erase(announcement);
    } else {
      announcement->second.abort = abort;
    }
    hand_back(id, finished);
    return true;
  }

  Connection::Wakeup arm(const Connection::Waker& waker) override {
    Connection::Wakeup wakeup = ending_ ? Connection::Wakeup() : wire_->arm(waker);
    wakeup.now |=
        exchange_.arm(waker) || !whole_.empty() || (needs_wire_ && !has_stripe_on_wire_ && !ending_);
    return wakeup;
  }
  void halt() noexcept override {
    lanes_->close();
    wire_->halt();
  }

  void trim() override {
    wire_->trim();
    if (const auto failure = ending_ ? ending_ : exchange_.failure();
        failure && ++trims_since_end_ > kTrimsOfGrace)
      throw PeerLostError(*failure);
    const std::uint64_t moved = exchange_.sent + exchange_.received;
    lanes_->trim(std::exchange(moved_at_trim_, moved) == moved && held_.empty() &&
                 exchange_.arrivals.empty());
    is_wire_full_ = false;
    if (!held_.empty()) exchange_.tell();
  }

  Traffic own_traffic() const override { return {exchange_.sent, exchange_.received}; }
  std::vector<std::string> lanes() const override { return lanes_->names(); }

 private:
  // One that the wire still holds, as it may if the frame has a long head or many buffers.
  struct Announcement {
    std::uint64_t ticket = 0;
    // Of a frame that was cancelled too late to stop its announcement, which this must not overtake.
    std::optional<Message> abort;
  };

  bool is_worth_spreading(std::uint64_t bytes) const noexcept {
    if (!lanes_->is_between_machines()) return bytes >= kWorthSpreadingOnOneMachine;
    return bytes >= kWorthSpreading || is_wire_full_ || !held_.empty();
  }

  void post(std::optional<Frame> note) {
    if (note) wire_.post(std::move(*note));
  }

  void announce(Frame& frame) {
    const std::uint64_t id = ids_[frame.ticket] = ++last_id_;
    const Frame& held = held_[id] = std::move(frame);
    exchange_.departures.add(id, held);
    announcements_[id];
    const std::uint64_t ticket = wire_.post(announcement_of(id, held), [this, id] { on_announced(id); });
    if (announcements_.contains(id)) announcements_[id].ticket = ticket;
  }

  void on_announced(std::uint64_t id) {
    if (const std::optional<Message> abort = announcements_.extract(id).mapped().abort)
      return post(abort->to_frame());
    exchange_.departures.release(id);
    needs_wire_ = !lanes_->has_open();
    lanes_->wake();
  }

  void hand_back(std::uint64_t id, std::vector<Frame>& finished) {
    finished.push_back(std::move(held_.extract(id).mapped()));
    ids_.erase(finished.back().ticket);
  }

  // After a lane has failed, it is the peer that ends the connection. If the peer has closed it all, then
  // what that had sent can still arrive.
  void on_news(std::vector<Frame>& finished) {
    for (const std::uint64_t id : exchange_.departures.take_written()) hand_back(id, finished);
    exchange_.arrivals.take_whole(whole_);
    const Connection::Traffic before = std::exchange(reported_, own_traffic());
    has_sent_ = reported_.sent != before.sent;
    has_received_ = reported_.received != before.received;
    if (ending_) return;
    if (exchange_.failure() && !std::exchange(has_told_failure_, true))
      post(Message{.type = Message::Type::broken}.to_frame());
    needs_wire_ = !lanes_->has_open() && exchange_.departures.has_stripe();
    if (needs_wire_ && !has_told_failure_) post(lanes_->open());
  }

  // So nothing waits for lanes that are slow to open, or never do.
  void send_stripe_on_wire() {
    if (has_stripe_on_wire_) return;
    const std::optional<Stripe> stripe = exchange_.departures.take_stripe();
    needs_wire_ = stripe.has_value();
    if (!stripe) return;
    Frame note = stripe->message.to_frame();
    note.parts.push_back({Buffer::allocate(stripe->message.size)});
    std::byte* next = note.parts[0].buffer.data();
    for (const Frame::Part& part : stripe->bytes.parts)
      next = std::ranges::copy(part.buffer.bytes(), next).out;
    has_stripe_on_wire_ = has_sent_ = true;
    wire_.post(std::move(note), [this, message = stripe->message] {
      has_stripe_on_wire_ = false;
      if (exchange_.departures.on_written(message)) exchange_.tell();
    });
  }

  void land(const Message& stripe, const Frame& note) {
    std::shared_ptr<const BufferChain> destination = exchange_.arrivals.find(stripe.id);
    require_sound(destination && note.parts.size() == 1 && note.parts[0].buffer.size() == stripe.size);
    for (std::uint64_t done = 0; done != stripe.size;) {
      const Buffer place = destination->at(stripe.offset + done, stripe.size - done);
      const auto copy = [&] { std::memcpy(place.data(), note.parts[0].buffer.data() + done, place.size()); };
      LentMemory* const lent = LentMemory::of(place);
      lent != nullptr ? void(lent->unless_taken_back(copy)) : copy();
      done += place.size();
    }
    destination = nullptr;
    if (exchange_.arrivals.on_landed(stripe)) exchange_.arrivals.take_whole(whole_);
  }

  const std::shared_ptr<LaneSet> lanes_;
  Exchange& exchange_;

  // By id, and their ids by ticket.
  std::map<std::uint64_t, Frame> held_;
  std::map<std::uint64_t, std::uint64_t> ids_;
  std::map<std::uint64_t, Announcement> announcements_;
  std::uint64_t last_id_ = 0;
  std::vector<Frame> whole_;
  bool is_wire_full_ = false;
  // Stripes wait, and no lane is open.
  bool needs_wire_ = false;
  bool has_stripe_on_wire_ = false;

  Connection::Traffic reported_;
  bool has_sent_ = false;
  bool has_received_ = false;
  std::uint64_t moved_at_trim_ = 0;

  bool has_told_failure_ = false;
  // Why the wire has ended.
  std::optional<std::string> ending_;
  int trims_since_end_ = 0;
};

}  // namespace

BulkRoute lane_route(std::shared_ptr<LaneSet> lanes) {
  const auto takes = lanes->is_between_machines() ? may_be_spread : may_be_spread_on_one_machine;
  return {takes, Message::starts, [lanes = std::move(lanes)](std::unique_ptr<Connection> wire) {
            return std::make_unique<LanePath>(std::move(wire), lanes);
          }};
}

}  // namespace tensorcall::transport::lanes
