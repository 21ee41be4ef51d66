#include "training/embedding/server.h"

#include <algorithm>
#include <deque>
#include <map>

#include "training/embedding/hold.h"
#include "training/embedding/steps.h"

namespace tensorcall::training {
namespace {

// A ticket for each trainer's rank.
using Tickets = std::map<int, std::uint64_t>;

// Gradients that wait for the lead's word. Thread-safe.
class Staged {
 public:
  void add(int rank, std::uint64_t ticket, RowValues gradients) {
    const std::lock_guard lock(mutex_);
    auto& waiting = by_rank_[rank];
    waiting.emplace_back(ticket, std::move(gradients));
    if (waiting.size() > kKept) waiting.pop_front();
  }

  std::vector<RowValues> take(const Tickets& tickets) {
    const std::lock_guard lock(mutex_);
    std::vector<RowValues> taken;
    for (const auto& [rank, ticket] : tickets) {
      auto& waiting = by_rank_[rank];
      const auto found = std::ranges::find(waiting, ticket, &Entry::first);
      if (found == waiting.end()) throw PeerLostError("a server has lost gradients, as it does in a restart");
      taken.push_back(std::move(found->second));
      waiting.erase(waiting.begin(), found + 1);
    }
    return taken;
  }

 private:
  using Entry = std::pair<std::uint64_t, RowValues>;
  // A trainer whose push has timed out may stage again while the lead is applying that push.
  static constexpr std::size_t kKept = 3;

  std::mutex mutex_;
  std::map<int, std::deque<Entry>> by_rank_;
};

// After a wait for a checkpoint. Its trainer has been told that it failed, and may push again.
void require_in_time(const ServedCall& call) {
  if (call.remaining() == Duration::zero())
    throw TimeoutError("a push has timed out while a checkpoint held the table");
}

struct TableServer {
  TableServer(const Service& own_service, const TableSpec& own_spec, std::int64_t server, Used used)
      : service(own_service),
        spec(own_spec),
        part(spec, server),
        hold(service.title()),
        restarts(service, std::move(used), [this] { hold.note_restart(); }),
        steps(service, spec, [this](const Steps::Pushes& pushes) { lead_step(pushes); }) {}

  // Each call from a client begins with this.
  void check_caller() { restarts.check(ServedCall::current().caller()); }

  void lead_step(const Steps::Pushes& pushes) {
    const double lr = pushes.begin()->second.lr;
    const double scale = spec.average ? 1.0 / static_cast<double>(pushes.size()) : 1.0;
    Tickets tickets;
    std::vector<RowValues> gradients;
    for (const auto& [rank, push] : pushes) {
      if (push.ticket == kNoTicket) continue;
      tickets[rank] = push.ticket;
      gradients.push_back(push.gradients);
    }
    // Adam counts only the steps in which it has a gradient.
    if (tickets.empty()) return;
    const Hold::Change change(hold);
    for (const auto& [rank, push] : pushes) require_in_time(push.call);
    std::vector<Future<void>> others;
    for (const int rank : std::span(spec.servers).subspan(1))
      others.push_back(service.start(rank, verb::kApply, tickets, lr, scale));
    part.step(gradients, lr, scale);
    for (Future<void>& other : others) Service::finish(std::move(other));
  }

  const Service service;
  const TableSpec spec;
  TablePart part;
  Hold hold;
  RestartDetector restarts;
  Staged staged;
  Steps steps;
};

using ServerPtr = std::shared_ptr<TableServer>;

void serve_rows(const Service& service, const ServerPtr& self) {
  service.serve(verb::kOpen, [self] { self->restarts.open(ServedCall::current().caller()); });
  service.serve(verb::kPull, [self](const Tensor& rows) {
    self->check_caller();
    self->hold.await_whole();
    return self->part.pull(rows);
  });
  service.serve(verb::kAssign, [self](Tensor rows, Tensor values) {
    self->check_caller();
    const Hold::Change change(self->hold);
    self->part.assign(self->part.checked(std::move(rows), std::move(values)));
  });
  service.serve(verb::kUpdate, [self](Tensor rows, Tensor values, double lr) {
    self->check_caller();
    const RowValues gradients = self->part.checked_gradients(std::move(rows), std::move(values));
    const Hold::Change change(self->hold);
    require_in_time(ServedCall::current());
    self->part.step({&gradients, 1}, lr, 1.0);
  });
}

void serve_steps(const Service& service, const ServerPtr& self) {
  service.serve(verb::kStage, [self](Tensor rows, Tensor values, std::uint64_t ticket) {
    self->check_caller();
    self->hold.await_whole();
    self->staged.add(ServedCall::current().caller(), ticket,
                     self->part.checked_gradients(std::move(rows), std::move(values)));
  });
  service.serve(verb::kPush, [self](Responder<int> responder, Tensor rows, Tensor values, double lr,
                                    std::uint64_t ticket) {
    self->check_caller();
    self->hold.await_whole();
    RowValues gradients = self->part.checked_gradients(std::move(rows), std::move(values));
    self->steps.push({std::move(responder), ServedCall::current(), std::move(gradients), lr, ticket});
  });
  service.serve(verb::kApply, [self](const Tickets& tickets, double lr, double scale) {
    const Hold::Change change(self->hold);
    self->part.step(self->staged.take(tickets), lr, scale);
  });
  service.serve(verb::kLeave, [self] { self->steps.excuse(ServedCall::current().caller()); });
  service.serve(verb::kMissing, [self] { return self->steps.missing(); });
}

void serve_checkpoints(const Service& service, const ServerPtr& self) {
  service.serve(verb::kHold, [self](std::uint64_t token) {
    const ServedCall call = ServedCall::current();
    self->check_caller();
    const RowState state = self->hold.acquire(token, call.caller());
    // Its release may have come and gone while this waited.
    if (call.cancelled()) self->hold.release(token);
    return std::pair(state, self->part.steps());
  });
  service.serve(verb::kRead, [self](std::uint64_t token, std::int64_t first, std::int64_t count,
                                    std::size_t begin, std::size_t end) {
    self->hold.renew(token);
    std::vector<Tensor> arrays = self->part.read(first, count);
    if (begin > end || end > arrays.size()) misuse("this table has only {} arrays", arrays.size());
    const auto wanted = std::span(arrays).subspan(begin, end - begin);
    return std::vector(wanted.begin(), wanted.end());
  });
  service.serve(verb::kWrite, [self](std::uint64_t token, std::int64_t first,
                                     const std::vector<std::optional<Tensor>>& arrays) {
    self->hold.set_whole(token, false);
    self->part.write(first, arrays);
  });
  service.serve(verb::kReset, [self](std::uint64_t token) {
    self->hold.set_whole(token, false);
    self->part.reset(self->spec);
  });
  service.serve(verb::kWritten, [self](std::uint64_t token, std::int64_t steps) {
    self->hold.renew(token);
    self->part.set_steps(steps);
    self->hold.set_whole(token, true);
  });
  service.serve(verb::kRelease, [self](std::uint64_t token) { self->hold.release(token); });
}

}  // namespace

void serve_table(const Service& service, const TableSpec& spec, std::int64_t server, Used used) {
  const auto self = std::make_shared<TableServer>(service, spec, server, std::move(used));
  serve_rows(service, self);
  serve_steps(service, self);
  serve_checkpoints(service, self);
  service.agent().watch_members([weak = std::weak_ptr(self)](const MemberChange& change) {
    const ServerPtr alive = weak.lock();
    if (!alive) return;
    if (change.kind == MemberChange::Kind::left) alive->hold.release_all_of(change.member.rank);
    alive->steps.review();
  });
  service.serve_description(spec.describe());
}

}  // namespace tensorcall::training
