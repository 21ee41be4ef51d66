#include "agents/collectives/series_retirer.h"

#include <array>

namespace tensorcall::agents {
namespace {

constexpr std::string_view kPrepare = "tensorcall:internal/collective/prepare";
constexpr std::string_view kDecide = "tensorcall:internal/collective/decide";

std::optional<bool> answer_to(rpc::Call& call) {
  try {
    return call.take() == Value(true);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

SeriesRetirer::SeriesRetirer(rpc::Engine& engine, const Roster& roster, SeriesTable& table)
    : engine_(engine), roster_(roster), table_(table) {
  const auto prepare = [&table](std::uint64_t series, std::uint64_t token, std::uint64_t count) {
    return table.prepare(series, count, token);
  };
  const auto decide = [&table](std::uint64_t series, std::uint64_t token, bool forget) {
    table.decide(series, token, forget);
  };
  engine.registry().add(kPrepare, detail::make_handler(prepare), {});
  engine.registry().add(kDecide, detail::make_handler(decide), {});
}

void SeriesRetirer::step(const std::shared_ptr<PeerLinks>& peers,
                         std::vector<SeriesTable::Retirable> retirable) {
  std::vector<std::uint64_t> tokens;
  std::unique_lock lock(mutex_);
  for (SeriesTable::Retirable& each : retirable) {
    const std::uint64_t token = ++last_token_;
    if (table_.prepare(each.series, each.count, token))
      retirements_.emplace(token, Retirement{std::move(each)});
  }
  for (const auto& [token, retirement] : retirements_) tokens.push_back(token);
  lock.unlock();
  for (const std::uint64_t token : tokens) send(peers, token);
}

void SeriesRetirer::send(const std::shared_ptr<PeerLinks>& peers, std::uint64_t token) {
  std::unique_lock lock(mutex_);
  const auto found = retirements_.find(token);
  if (found == retirements_.end()) return;
  Retirement& retirement = found->second;
  const std::string_view function = retirement.is_decided ? kDecide : kPrepare;
  const std::array arguments = {
      Value::from(retirement.subject.series), Value::from(token),
      retirement.is_decided ? Value(retirement.all_agree) : Value::from(retirement.subject.count)};
  const std::vector<Participant> members = std::exchange(retirement.unsent, {});
  lock.unlock();
  for (const Participant& member : members) {
    const MemberState state = roster_.state_of(member.incarnation).value_or(MemberState::left);
    if (state != MemberState::present) {
      on_answer(peers, token, member, state == MemberState::left ? std::optional(false) : std::nullopt);
      continue;
    }
    const auto started = engine_.call({peers->link_to(member.rank)}, detail::CallStyle::async, function,
                                      arguments, {.timeout = kNoTimeout});
    const auto call = detail::Ref<rpc::Call>::to(static_cast<rpc::Call&>(*started));
    call->on_end(detail::make_task(
        [this, peers, token, member, call] { on_answer(peers, token, member, answer_to(*call)); }));
  }
}

// The coordinator's own series stays frozen until the last member knows the decision, so that no second
// retirement of it can begin.
void SeriesRetirer::on_answer(const std::shared_ptr<PeerLinks>& peers, std::uint64_t token,
                              const Participant& member, std::optional<bool> agrees) {
  std::unique_lock lock(mutex_);
  Retirement& retirement = retirements_.at(token);
  if (!agrees) return retirement.unsent.push_back(member);
  if (!retirement.is_decided) retirement.all_agree = retirement.all_agree && *agrees;
  if (--retirement.unanswered != 0) return;
  if (std::exchange(retirement.is_decided, true)) {
    const Retirement ended = std::move(retirements_.extract(token).mapped());
    lock.unlock();
    return table_.decide(ended.subject.series, token, ended.all_agree);
  }
  retirement.unsent = retirement.subject.others;
  retirement.unanswered = retirement.unsent.size();
  lock.unlock();
  send(peers, token);
}

}  // namespace tensorcall::agents
