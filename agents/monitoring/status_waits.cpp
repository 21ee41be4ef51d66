#include "agents/monitoring/status_waits.h"

#include <set>

#include <tensorcall/convert.h>

#include "agents/collectives/collectives.h"
#include "core/trace/text.h"
#include "rpc/waits/open_calls.h"

namespace tensorcall::agents {
namespace {

using rpc::OpenCalls;

// Python is left alone unless a handler has taken this long, or stacks are wanted.
constexpr Duration kSuspiciousRun = std::chrono::milliseconds(500);
constexpr std::size_t kLongestReportedName = 200;

// As text, since JSON's numbers may lose digits. It is empty for 0.
std::string id_as_text(std::uint64_t id) { return id == 0 ? "" : std::to_string(id); }

double seconds_since(core::Time time) { return core::seconds(core::Clock::now() - time); }

Value wait_row(const OpenCalls::Served& call) {
  static constexpr const char* kStates[] = {"queued",  "in_line",    "turn",     "reference", "batch",
                                            "running", "collective", "deferred", "consumer"};
  static_assert(std::size(kStates) == static_cast<std::size_t>(OpenCalls::State::consumer) + 1);
  std::vector<std::string> blockers;
  std::ranges::transform(call.blockers, std::back_inserter(blockers), id_as_text);
  return Value::dict({{"key", id_as_text(call.key)},
                      {"function", core::escaped_name(call.function, kLongestReportedName)},
                      {"caller", call.caller},
                      {"state", kStates[static_cast<std::size_t>(call.state)]},
                      {"seconds", seconds_since(call.since)},
                      {"thread", id_as_text(call.thread)},
                      {"loop", id_as_text(call.loop)},
                      {"blockers", Value::from(blockers)},
                      {"calls", Value::from(call.calls)}});
}

Value wait_row(const OpenCalls::Made& call) {
  return Value::dict({{"key", id_as_text(call.key)},
                      {"sequence", call.sequence},
                      {"function", core::escaped_name(call.function, kLongestReportedName)},
                      {"peer", call.link->peer_rank()},
                      {"seconds", seconds_since(call.start)},
                      {"thread", id_as_text(call.thread)}});
}

Value wait_row(const SeriesTable::Open& open) {
  std::vector<Value::Entry> row = {{"id", id_as_text(open.series) + "/" + std::to_string(open.number)}};
  if (const std::optional<Collective>& own = open.collective) {
    row.insert(row.end(), {{"what", own->what},
                           {"root", own->has_value() ? Value() : Value::from(own->root)},
                           {"missing", Value::from(open.missing)},
                           {"seconds", seconds_since(own->start)},
                           {"thread", id_as_text(own->thread)}});
  }
  return Value::dict(std::move(row));
}

template <class Item>
Value wait_rows(const std::vector<Item>& items) {
  std::vector<Value> rows;
  rows.reserve(items.size());
  for (const Item& item : items) rows.push_back(wait_row(item));
  return Value::list(std::move(rows));
}

// None if Python has not been asked.
Value python_stacks(const rpc::Engine& engine, const OpenCalls& open,
                    const std::vector<SeriesTable::Open>& collectives, bool with_stacks) {
  std::set<std::uint64_t> owners;
  for (const OpenCalls::Served& call : open.served) {
    if (!with_stacks && core::Clock::now() - call.since < kSuspiciousRun) continue;
    if (call.thread != 0) owners.insert(call.thread);
    if (call.loop != 0) owners.insert({call.key, call.loop});
  }
  if (!engine.read_stacks() || (owners.empty() && !with_stacks)) return {};
  owners.insert(engine.main_thread());
  for (const OpenCalls::Made& call : open.made) owners.insert(call.thread);
  for (const SeriesTable::Open& each : collectives)
    owners.insert(each.collective ? each.collective->thread : 0);
  return engine.read_stacks()({owners.begin(), owners.end()}, with_stacks);
}

}  // namespace

Value waits_of(const detail::Group& group, bool with_stacks) {
  rpc::Engine& engine = group.engine();
  const OpenCalls open(engine);
  const std::vector<SeriesTable::Open> collectives = group.collectives().list_open();
  return Value::dict({{"served", wait_rows(open.served)},
                      {"made", wait_rows(open.made)},
                      {"collectives", wait_rows(collectives)},
                      {"has_all_handlers", open.has_all_handlers},
                      {"exhausted_places", open.exhausted_places},
                      {"main_thread", id_as_text(engine.main_thread())},
                      {"python", python_stacks(engine, open, collectives, with_stacks)}});
}

}  // namespace tensorcall::agents
