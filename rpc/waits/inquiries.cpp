#include "rpc/waits/inquiries.h"

#include <algorithm>

#include <fmt/core.h>

#include "core/trace/text.h"
#include "rpc/engine.h"

namespace tensorcall::rpc {
namespace {

constexpr std::size_t kMostQuestions = 1024;
constexpr std::size_t kLongestNameInStatus = 100;

std::string name_in_status(const std::string& function) {
  return fmt::format("'{}'", core::escaped_name(function, kLongestNameInStatus));
}

std::string call_in_status(const OpenCalls::Made& call) {
  return fmt::format("the call of {} on {}{}", name_in_status(call.function),
                     core::escaped_name(call.link->peer(), kLongestNameInStatus),
                     call.id == 0 ? ", which had not been sent" : "");
}

// It continues a sentence whose subject is the call. `depth` bounds a cycle among this agent's own calls.
std::string status_of(const OpenCalls::Served& call, const OpenCalls& open, int depth = 3) {
  using State = OpenCalls::State;
  if (!call.calls.empty()) return "was waiting for " + call_in_status(open.made[call.calls[0]]);
  const OpenCalls::Served* blocker =
      depth == 0 || call.blockers.empty() ? nullptr : open.find(call.blockers[0]);
  const auto behind = [&](std::string_view known, std::string_view joint, std::string_view unknown) {
    if (blocker == nullptr) return std::string(unknown);
    return fmt::format("{} {}, which {}{}", known, name_in_status(blocker->function), joint,
                       status_of(*blocker, open, depth - 1));
  };
  const double seconds = core::seconds(core::Clock::now() - call.since);
  const std::string age = fmt::format("{:.{}f} s", seconds, seconds < 1 ? 2 : 1);
  switch (call.state) {
    case State::queued:
      if (open.exhausted_places == 0) return "had not started";
      return fmt::format("was queued, since max_running_handlers ({}) was reached", open.exhausted_places);
    case State::in_line:
      if (blocker != nullptr && blocker->state == State::turn) return status_of(*blocker, open, depth);
      return behind("was queued behind", "", "was queued behind earlier calls");
    case State::turn:
      return behind("was queued behind", "held the turn and ", "was waiting for its turn");
    case State::reference:
      return behind("was waiting for a reference's value from", "", "was waiting for a reference's value");
    case State::batch:
      return behind("was waiting for a batch of", "", "was waiting for its batch to start");
    case State::collective:
      return "was waiting in a collective";
    case State::consumer:
      return "was waiting for its items to be taken";
    case State::deferred:
      if (call.loop == 0) return fmt::format("had started {} ago, and had not been answered", age);
      if (const auto blocking = std::ranges::find(open.made, call.loop, &OpenCalls::Made::thread);
          blocking != open.made.end())
        return "was waiting for its event loop, which was blocked in " + call_in_status(*blocking);
      [[fallthrough]];
    default:
      return "had been running for " + age;
  }
}

}  // namespace

void Inquiries::on_question(Link& link, std::uint64_t id, std::uint64_t hops) {
  Lock lock(mutex_);
  if (questions_.size() < kMostQuestions) {
    questions_.insert_or_assign(
        link.stats().key_of_served(id),
        Question{link.weak_from_this(), id, std::min(hops, CallStatuses::kMostHops), core::Clock::now()});
  }
  schedule(lock);
}

void Inquiries::on_nested_status() {
  Lock lock(mutex_);
  if (is_scheduled_ || !questions_.empty()) schedule(lock);
}

// Lets go of the lock.
void Inquiries::schedule(Lock& lock) {
  has_news_ = true;
  const bool is_first = !std::exchange(is_scheduled_, true);
  const core::Time time = next_time_;
  lock.unlock();
  if (!is_first) return;
  std::unique_ptr<Task> task = detail::make_task([this] { answer_all(); });
  time > core::Clock::now() ? engine_.run_at(time, std::move(task))
                            : engine_.scheduler().post_urgent(std::move(task));
}

// One snapshot serves all questions. Pausing for a multiple of its time bounds its share of a core.
void Inquiries::answer_all() {
  const core::Time start = core::Clock::now();
  Lock lock(mutex_);
  has_news_ = false;
  auto questions = std::exchange(questions_, {});
  lock.unlock();
  const OpenCalls open(engine_);
  for (auto next = questions.begin(); next != questions.end();) {
    auto& [key, question] = *next;
    const OpenCalls::Served* call = start < question.time + CallStatuses::kLife ? open.find(key) : nullptr;
    next = call != nullptr && answer(question, *call, open) ? std::next(next) : questions.erase(next);
  }
  const core::Time end = core::Clock::now();
  lock.lock();
  questions_.merge(questions);
  next_time_ = end + std::min(9 * (end - start), CallStatuses::kLife / 10);
  is_scheduled_ = false;
  if (has_news_) schedule(lock);
}

bool Inquiries::answer(Question& question, const OpenCalls::Served& call, const OpenCalls& open) {
  const std::shared_ptr<Link> link = question.link.lock();
  const OpenCalls::Made* nested = call.calls.empty() ? nullptr : &open.made[call.calls[0]];
  const bool passes_on = nested != nullptr && nested->id != 0 && question.hops != 0;
  std::string rest;
  if (passes_on) {
    nested->link->locked([&] {
      CallStatuses& statuses = nested->link->outgoing().in_flight().statuses();
      if (nested->link->connection()) statuses.ask(nested->id, question.hops - 1, question.time);
      rest = statuses.of(nested->id);
    });
  }
  if (!link || std::exchange(question.told, rest) == rest) return passes_on;
  const std::string text = status_of(call, open) + (rest.empty() ? "" : ", which " + rest);
  link->locked([&] {
    if (!link->connection()) return;
    serde::Preamble preamble{.kind = serde::Kind::status, .id = question.id};
    Frame frame;
    const std::uint64_t room = link->peer_intake().limits.max_message_bytes - sizeof preamble;
    encode_bytes(core::start_of(text, std::min<std::uint64_t>(room, CallStatuses::kMostBytes)), preamble,
                 frame);
    link->transmit(preamble, frame, false);
  });
  return passes_on;
}

}  // namespace tensorcall::rpc
