#include "transport/tensorpipe/pipe.h"

#include <atomic>
#include <condition_variable>
#include <sstream>

#include <fmt/core.h>
#include <openssl/crypto.h>

#include "core/os/system.h"

namespace tensorcall::transport::pipes {
namespace {

// The ticket's first share goes as metadata and the rest as a tensor, so each connection carries one.
constexpr std::size_t kTicketShare = 32;

// Messages with tensors, whose memory TensorPipe may still read. One is written while this side hears that
// the last has been. More would only delay small frames.
constexpr int kMostLoans = 2;

// Without the place in TensorPipe's sources.
std::string reason_of(const tp::Error& error) {
  const std::string text = error.what();
  return text.substr(0, text.find(" (this error originated"));
}

// TensorPipe counts nothing. This is its encoding, to within a few bytes.
template <class Message>
std::uint64_t size_on_wire(const Message& message, int lanes) {
  std::uint64_t size = 16 + message.metadata.size();
  for (const auto& tensor : message.tensors)
    size += 26 + tensor.metadata.size() + tensor.length + std::size_t{8} * std::max(lanes, 1);
  return size;
}

}  // namespace

Invitation Invitation::parse(const std::string& text) {
  Invitation parsed;
  std::istringstream(text) >> parsed.back_end >> parsed.lanes >> parsed.address >> parsed.ticket;
  if (parsed.lanes < 0 || parsed.lanes > BackEnd::kMostLanes || parsed.ticket.size() <= kTicketShare)
    throw SerializationError("the peer sent a malformed invitation to a pipe");
  return parsed;
}

std::string Invitation::to_text() const {
  return fmt::format("{} {} {} {}", back_end, lanes, address, ticket);
}

// What the callbacks keep alive. They run one at a time, on any thread that is in TensorPipe, even within a
// call from here. So TensorPipe is never called under the lock.
class Pipe::Shared : public std::enable_shared_from_this<Shared> {
 public:
  Shared(const Invitation& invitation, Intake terms)
      : lanes(invitation.lanes), ticket(invitation.ticket), intake(std::move(terms)) {}

  void await_ticket(const std::shared_ptr<tp::Listener>& own) {
    listener = own;
    own->accept(step([](Shared& self, const std::shared_ptr<tp::Pipe>& accepted) {
      if (const std::lock_guard lock(self.mutex); !self.is_closed) self.pipe = accepted;
      accepted->readDescriptor(self.step(&Shared::read_ticket));
    }));
  }

  void read_next() {
    if (const auto open = open_pipe()) open->readDescriptor(step(&Shared::read_message));
  }

  void write(tp::Message message) {
    const int lent = message.tensors.empty() ? 0 : 1;
    std::unique_lock lock(mutex);
    const auto open = pipe;
    loans += lent;
    traffic.sent += size_on_wire(message, lanes);
    lock.unlock();
    open->write(std::move(message), [self = shared_from_this(), lent](const tp::Error& error) {
      if (error) self->fail(reason_of(error));
      if (lent == 0) return;
      std::unique_lock held(self->mutex);
      if (--self->loans == 0) self->returned.notify_all();
      if (!std::exchange(self->is_room_wanted, false)) return;
      held.unlock();
      self->report([&] { self->news.has_written = true; });
    });
  }

  const int lanes;
  std::string ticket;

  std::mutex mutex;
  std::condition_variable returned;
  std::shared_ptr<tp::Listener> listener;
  std::shared_ptr<tp::Pipe> pipe;
  bool is_closed = false;
  Intake intake;
  News news;
  int loans = 0;
  bool is_room_wanted = false;
  Connection::Traffic traffic;
  Connection::Waker waker;
  // Relaxed: it only says that the lock is worth taking.
  std::atomic<bool> has_news{false};

 private:
  // A callback that calls `work(*this, results...)` unless there is an error.
  template <class Work>
  struct Callback {
    template <class... Results>
    void operator()(const tp::Error& error, const Results&... results) const {
      try {
        error ? self->fail(reason_of(error)) : std::invoke(work, *self, results...);
      } catch (const std::exception&) {
        self->report([&] { self->news.refusal = std::current_exception(); });
      }
    }

    std::shared_ptr<Shared> self;
    Work work;
  };

  template <class Work>
  Callback<Work> step(Work work) {
    return {shared_from_this(), std::move(work)};
  }

  template <class Change>
  void report(Change change) {
    std::unique_lock lock(mutex);
    change();
    has_news.store(true, std::memory_order_relaxed);
    const Connection::Waker wake = std::exchange(waker, nullptr);
    lock.unlock();
    if (wake) wake();
  }

  void fail(const std::string& reason) {
    report([&] { news.failure = news.failure.value_or(reason); });
  }

  std::shared_ptr<tp::Pipe> open_pipe() {
    const std::lock_guard lock(mutex);
    return pipe;
  }

  void read_ticket(const tp::Descriptor& message) {
    constexpr const char* kStranger = "something other than the peer has connected";
    const auto open = open_pipe();
    if (!open) return;
    if (message.metadata.size() != kTicketShare || !message.payloads.empty() || message.tensors.size() != 1 ||
        message.tensors[0].length != ticket.size() - kTicketShare || !is_on_host(message.tensors[0]))
      return fail(kStranger);
    const auto shown = std::make_shared<std::string>(message.metadata);
    shown->resize(ticket.size());
    open->read({.tensors = {{tp::CpuBuffer{shown->data() + kTicketShare}}}},
               step([shown, size = size_on_wire(message, lanes)](Shared& self) {
                 if (CRYPTO_memcmp(shown->data(), self.ticket.data(), shown->size()) != 0)
                   return self.fail(kStranger);
                 std::shared_ptr<tp::Listener> closing;
                 self.report([&] {
                   self.news.is_proved = true;
                   self.traffic.received += size;
                   closing = std::move(self.listener);
                 });
                 self.read_next();
               }));
  }

  void read_message(const tp::Descriptor& message) {
    std::unique_lock lock(mutex);
    const auto open = pipe;
    if (!open) return;
    Unpacker::Step next = unpacker_.take(message, intake);
    lock.unlock();
    tp::Allocation allocation = std::move(next.allocation);
    open->read(std::move(allocation),
               step([next = std::move(next), size = size_on_wire(message, lanes)](Shared& self) {
                 self.report([&] {
                   if (self.is_closed) return;
                   self.traffic.received += size;
                   self.news.has_read = true;
                   self.news.acknowledged = next.acknowledged;
                   if (next.completes_frame)
                     self.news.arrivals.push_back({std::move(*next.frame), next.is_small});
                 });
               }));
    open->readDescriptor(step(&Shared::read_message));
  }

  Unpacker unpacker_;
};

Pipe::Pipe(BackEnd& back_end, const std::string& host, const Intake& intake)
    : invitation_{.back_end = back_end.name(),
                  .lanes = back_end.lanes(),
                  .ticket = core::random_hex(kTicketShare / 2 * (1 + std::max(back_end.lanes(), 1)))},
      context_(back_end, invitation_.lanes, host),
      shared_(std::make_shared<Shared>(invitation_, intake)) {
  const auto listener = context_->listen({back_end.name() + "://" + any_port_of(host)});
  invitation_.address = listener->address(back_end.name());
  shared_->await_ticket(listener);
}

Pipe::Pipe(BackEnd& back_end, Invitation invitation, const Intake& intake)
    : invitation_(std::move(invitation)),
      context_(back_end, invitation_.lanes, {}),
      shared_(std::make_shared<Shared>(invitation_, intake)) {
  shared_->pipe = context_->connect(back_end.name() + "://" + invitation_.address);
  std::string& ticket = shared_->ticket;
  write({.metadata = ticket.substr(0, kTicketShare),
         .tensors = {tensor_at(ticket.data() + kTicketShare, ticket.size() - kTicketShare)}});
}

void Pipe::set_intake(const Intake& intake) {
  const std::lock_guard lock(shared_->mutex);
  shared_->intake = intake;
}

void Pipe::start_reading() { shared_->read_next(); }
void Pipe::write(tp::Message message) { shared_->write(std::move(message)); }

bool Pipe::has_room() {
  const std::lock_guard lock(shared_->mutex);
  shared_->is_room_wanted = shared_->loans >= kMostLoans;
  return !shared_->is_room_wanted;
}

void Pipe::close() noexcept {
  std::unique_lock lock(shared_->mutex);
  if (std::exchange(shared_->is_closed, true)) return;
  const auto closing = std::pair(std::move(shared_->listener), std::move(shared_->pipe));
  shared_->waker = nullptr;
  lock.unlock();
  context_->join();
  lock.lock();
  shared_->returned.wait(lock, [&] { return shared_->loans == 0; });
  lock.unlock();
}

bool Pipe::has_news() const noexcept { return shared_->has_news.load(std::memory_order_relaxed); }

Pipe::News Pipe::take_news() {
  const std::lock_guard lock(shared_->mutex);
  shared_->has_news.store(false, std::memory_order_relaxed);
  return std::exchange(shared_->news, {});
}

bool Pipe::arm(const Connection::Waker& waker) {
  const std::lock_guard lock(shared_->mutex);
  shared_->waker = waker;
  return has_news();
}

void Pipe::disarm() {
  const std::lock_guard lock(shared_->mutex);
  shared_->waker = nullptr;
}

Connection::Traffic Pipe::traffic() const {
  const std::lock_guard lock(shared_->mutex);
  return shared_->traffic;
}

}  // namespace tensorcall::transport::pipes
