#include "transport/cuda/protocol/sender.h"

#include <algorithm>

#include <libdeflate.h>

#include "core/device/device_parts.h"

namespace tensorcall::transport::cuda {
namespace {

// A copy, since a receiver in this process would get the buffer itself, and keep the slot.
void put_inline(const Item& item, Entry& entry, Frame& note) {
  entry.is_inline = 1;
  entry.block = libdeflate_crc32(0, item.data, item.size);
  note.parts.push_back({Buffer::copy_of({item.data, item.size})});
}

}  // namespace

Sender::Sender(Wire& wire, std::shared_ptr<TaskInbox> inbox, const PeerConfig& config)
    : wire_(wire),
      counters_(*config.counters),
      exporter_(wire, inbox, config),
      streamer_(wire, exporter_, std::move(inbox), config) {}

void Sender::send(Frame& frame) {
  Outgoing& outgoing = outgoing_[frame.ticket];
  outgoing.frame = std::move(frame);
  outgoing.staged = &Staged::in(outgoing.frame);
  for (const Frame::Part& part : outgoing.frame.parts) {
    if (!core::is_on_device(part)) outgoing.host_parts.push_back(part);
  }
  Lane& lane = lanes_[outgoing.staged->lane()];
  outgoing.place = lane.insert(lane.end(), &outgoing);
  advance();
}

bool Sender::flush(std::vector<Frame>& finished) {
  const bool dispatched = advance();
  const bool streamed = streamer_.advance();
  for (const std::uint64_t ticket : std::exchange(sent_, {}))
    finished.push_back(std::move(outgoing_.extract(ticket).mapped().frame));
  return dispatched || streamed;
}

// One that is not yet prepared waits for a note, and those wake the connection by themselves.
bool Sender::arm(const Connection::Waker& waker) {
  bool has_work = streamer_.arm(waker) || !sent_.empty();
  for (const auto& [stream, lane] : lanes_) {
    Outgoing& first = *lane.front();
    has_work |= first.prepared == first.staged->items().size() &&
                first.staged->written().ended_or_wake(waker, first.is_watched);
  }
  return has_work;
}

bool Sender::detach_some(std::uint64_t ticket) {
  Outgoing& outgoing = outgoing_.at(ticket);
  if (!outgoing.place) {
    if (!wire_->detach_some(outgoing.note)) return false;
    streamer_.detach(ticket);
    return true;
  }
  const auto is_borrowed = [](const Buffer& buffer) {
    return !buffer.is_shared() && (buffer.storage() == nullptr || !buffer.storage()->offered());
  };
  if (!outgoing.copier.step(outgoing.host_parts, is_borrowed)) return false;
  if (!outgoing.staged->detach()) return true;
  outgoing.prepared = 0;
  outgoing.is_watched = false;
  advance();
  return true;
}

// Once it has begun to leave it arrives, so that no loan or chunk is left without its message.
bool Sender::cancel(std::uint64_t ticket, std::vector<Frame>& finished) {
  Outgoing& outgoing = outgoing_.at(ticket);
  if (!outgoing.place) {
    streamer_.cancel(ticket);
    return false;
  }
  lanes_.at(outgoing.staged->lane()).erase(*outgoing.place);
  finished.push_back(std::move(outgoing.frame));
  outgoing_.erase(ticket);
  advance();
  return true;
}

void Sender::on_note(NoteReader& note) {
  switch (note.type()) {
    case NoteType::door:
      exporter_.on_door(note.text());
      break;
    case NoteType::no_door:
      exporter_.on_no_door(note.text());
      break;
    case NoteType::verdict: {
      const auto verdict = note.read<Verdict>();
      on_verdict(verdict, note.text());
      break;
    }
    case NoteType::missed:
      return exporter_.on_missed(note.read<std::uint64_t>());
    case NoteType::collected:
      exporter_.on_collected();
      break;
    default:
      expect(note.type() == NoteType::release);
      while (!note.rest().empty()) exporter_.on_release(note.read<std::uint64_t>());
      return;
  }
  advance();
}

bool Sender::advance() {
  bool moved = false;
  for (auto each = lanes_.begin(); each != lanes_.end();) {
    Lane& lane = each->second;
    for (; !lane.empty() && is_ready(*lane.front()); lane.pop_front()) {
      dispatch(*lane.front());
      moved = true;
    }
    each = lane.empty() ? lanes_.erase(each) : std::next(each);
  }
  return moved;
}

bool Sender::is_ready(Outgoing& outgoing) {
  const Staged& staged = *outgoing.staged;
  if (!staged.error().empty()) outgoing.error = "the sender " + staged.error();
  if (!outgoing.error.empty()) return true;
  if (outgoing.prepared == 0 && staged.window() != nullptr && !exporter_.prepare(*staged.window()))
    return false;
  for (; outgoing.prepared != staged.items().size(); ++outgoing.prepared) {
    if (!exporter_.prepare(staged.items()[outgoing.prepared])) return false;
  }
  try {
    return staged.written().has_passed();
  } catch (const DeviceError& error) {
    outgoing.error = std::string("the sender ") + error.what();
    return true;
  }
}

void Sender::dispatch(Outgoing& outgoing) {
  outgoing.place.reset();
  const std::uint64_t ticket = outgoing.frame.ticket;
  const std::string_view error = std::string_view(outgoing.error).substr(0, kLongestText);
  const Staged& staged = *outgoing.staged;
  Frame note = make_note(NoteType::message, Message{ticket, static_cast<std::uint32_t>(staged.items().size()),
                                                    static_cast<std::uint32_t>(error.size())});
  const CudaPath path_of_pieces =
      staged.window() != nullptr ? exporter_.path_of(*staged.window()) : CudaPath::host;
  std::deque<Item> in_pieces;
  auto item = staged.items().begin();
  Frame::Part* host_part = outgoing.host_parts.begin();
  std::uint32_t index = 0;
  for (const Frame::Part& part : outgoing.frame.parts) {
    if (core::is_on_device(part)) {
      Entry entry = error.empty() ? exporter_.lend(*item) : Entry{.size = item->size};
      entry.index = index;
      if (error.empty() && entry.loan == 0) {
        entry.path = path_of_pieces;
        staged.is_inline() ? put_inline(*item, entry, note) : in_pieces.push_back(*item);
      }
      if (error.empty()) counters_.count_sent(entry.path);
      append(note, entry);
      ++item;
    } else {
      note.parts.push_back(std::move(*host_part++));
    }
    index += part.continues ? 0 : 1;
  }
  append_text(note, error);
  note.head.append(outgoing.frame.head);
  streamer_.add(ticket, std::move(in_pieces), path_of_pieces != CudaPath::host ? staged.window() : nullptr);
  // The pieces follow the note, so that the receiver has somewhere to put them.
  outgoing.note = wire_.post(std::move(note), [this, ticket] {
    streamer_.start(ticket, [this, ticket] { sent_.push_back(ticket); });
  });
}

void Sender::on_verdict(const Verdict& verdict, const std::string& reason) {
  exporter_.on_verdict(verdict, reason);
  if (verdict.reach != Reach::none) return;
  expect(!reason.empty());
  const auto is_refused = [&](const Item& item) { return item.gpu->index() == verdict.source; };
  for (auto& [ticket, outgoing] : outgoing_) {
    if (std::ranges::any_of(outgoing.staged->items(), is_refused)) outgoing.error = reason;
  }
}

}  // namespace tensorcall::transport::cuda
