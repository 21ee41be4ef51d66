#include "agents/monitoring/metrics_page.h"

#include <array>
#include <map>

#include <fmt/format.h>

#include "core/os/usage.h"
#include "core/trace/text.h"

namespace tensorcall::agents {
namespace {

// The bounds of a histogram's buckets are the powers of two from 8 us to 275 s, in nanoseconds. The agent's
// own steps begin there, so the counts are exact, which they would not be for round numbers.
constexpr int kFirstBucketBits = 13;
constexpr int kLastBucketBits = 38;
constexpr std::size_t kLongestFunctionLabel = 200;

// A label's value must be UTF-8, and has three escapes.
std::string label(std::string_view name, std::string_view value) {
  std::string text = fmt::format("{}=\"", name);
  for (const char each : core::escaped(value)) {
    if (each == '\\' || each == '"' || each == '\n') text += '\\';
    text += each == '\n' ? 'n' : each;
  }
  return text + '"';
}

// The format wants the samples of a metric together, after its help and its type.
class Exposition {
 public:
  // A name that ends in _total is a counter's, and any other a gauge's.
  template <class Number>
  void add(const std::string& name, std::string_view help, std::string_view labels, Number value) {
    fmt::format_to(metric(name, name.ends_with("_total") ? "counter" : "gauge", help), "{}{} {}\n", name,
                   labels.empty() ? "" : fmt::format("{{{}}}", labels), value);
  }

  void add_histogram(const std::string& name, std::string_view help, std::string_view labels,
                     const rpc::Histogram& times) {
    const auto out = metric(name, "histogram", help);
    for (int bits = kFirstBucketBits; bits <= kLastBucketBits; ++bits) {
      const Duration bound(std::int64_t{1} << bits);
      fmt::format_to(out, "{}_bucket{{{},le=\"{}\"}} {}\n", name, labels, core::seconds(bound),
                     times.count_below(bound));
    }
    fmt::format_to(out, "{0}_bucket{{{1},le=\"+Inf\"}} {2}\n{0}_sum{{{1}}} {3}\n{0}_count{{{1}}} {2}\n", name,
                   labels, times.count_below(kNoTimeout), times.total_seconds());
  }

  std::string text() const {
    std::string all;
    for (const auto& [name, lines] : metrics_) all += lines;
    return all;
  }

 private:
  std::back_insert_iterator<std::string> metric(const std::string& name, std::string_view type,
                                                std::string_view help) {
    std::string& lines = metrics_[name];
    if (lines.empty()) lines = fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
    return std::back_inserter(lines);
  }

  std::map<std::string, std::string> metrics_;
};

// `side` is "made" or "served".
void expose_calls(Exposition& page, std::string_view side, const std::string& labels,
                  const rpc::Counters& counters) {
  const CallStats stats = counters.stats();
  if (stats.calls == 0 && stats.errors == 0) return;
  const std::string prefix = fmt::format("tensorcall_{}_", side);
  page.add(prefix + "calls_total", "Calls that have begun.", labels, stats.calls);
  page.add(prefix + "errors_total", "Calls that have failed.", labels, stats.errors);
  page.add(prefix + "calls_in_flight", "Calls that have begun and not ended.", labels, stats.in_flight);
  page.add(prefix + "oldest_call_age_seconds", "The age of the oldest call in flight, or 0.", labels,
           core::seconds(stats.oldest));
  page.add(prefix + "sent_bytes_total", "Encoded arguments or results that were sent.", labels,
           stats.sent.payload_bytes);
  page.add(prefix + "received_bytes_total", "Encoded arguments or results that were received.", labels,
           stats.received.payload_bytes);
  page.add_histogram(prefix + "call_duration_seconds", "The time that successful calls took.", labels,
                     counters.times());
}

// Names that look the same once they are cut and escaped share their series.
void expose_functions(Exposition& page, const std::string& labels, const rpc::StatsByFunction& calls) {
  std::map<std::string, rpc::FunctionCounters> by_label;
  for (const auto& [id, account] : calls.accounts()) {
    rpc::FunctionCounters& sum =
        by_label[labels + "," + label("function", core::start_of(account.function, kLongestFunctionLabel))];
    sum.made.add(account.made);
    sum.served.add(account.served);
  }
  for (const auto& [own_labels, sum] : by_label) {
    expose_calls(page, "made", own_labels, sum.made);
    expose_calls(page, "served", own_labels, sum.served);
  }
}

void expose_peers(Exposition& page, const std::string& labels, const std::map<int, PeerStats>& peers) {
  const auto sum = [&](const auto& part) {
    std::uint64_t total = 0;
    for (const auto& [rank, peer] : peers) total += std::invoke(part, peer);
    return total;
  };
  page.add("tensorcall_backlog_calls", "Calls that wait here for a connection or for a peer's credit.",
           labels, sum(&PeerStats::backlog_calls));
  page.add("tensorcall_backlog_bytes", "The size of the calls in the backlog.", labels,
           sum(&PeerStats::backlog_bytes));
  page.add("tensorcall_failed_sends_total", "One-way sends that failed or were never confirmed.", labels,
           sum(&PeerStats::failed_sends));

  constexpr std::array kCudaPaths = {"ipc", "given", "shared", "same_process", "host"};
  static_assert(kCudaPaths.size() == PeerStats::Direction().cuda_tensors_by_path.size());
  for (const auto& each :
       {std::pair("sent", &PeerStats::sent), std::pair("received", &PeerStats::received)}) {
    const auto direction = each.second;
    page.add(fmt::format("tensorcall_wire_{}_bytes_total", each.first),
             "What the connections for calls with members have moved, with framing.", labels,
             sum([&](const PeerStats& peer) { return (peer.*direction).wire_bytes; }));
    for (std::size_t i = 0; i != kCudaPaths.size(); ++i) {
      page.add(fmt::format("tensorcall_cuda_tensors_{}_total", each.first),
               "CUDA tensors, by the way that they travelled.", labels + "," + label("path", kCudaPaths[i]),
               sum([&](const PeerStats& peer) { return (peer.*direction).cuda_tensors_by_path[i]; }));
    }
  }

  std::map<std::string, std::uint64_t> by_transport;
  for (const auto& [rank, peer] : peers) {
    if (!peer.transport.empty()) ++by_transport[label("transport", peer.transport)];
  }
  for (const auto& [transport, count] : by_transport) {
    page.add("tensorcall_peers", "Members that this agent has exchanged calls with.",
             fmt::format("{},{}", labels, transport), count);
  }
}

void expose_agent(Exposition& page, const detail::Group& group, const std::string& labels) {
  rpc::StatsByFunction calls;
  const AgentStats stats = group.stats(calls);
  expose_functions(page, labels, calls);
  expose_peers(page, labels, stats.peers);
  page.add("tensorcall_members", "The members that are present in the group, as this agent sees it.", labels,
           group.roster().members().size());
  page.add("tensorcall_in_shutdown", "1 while the agent waits in shutdown, and otherwise 0.", labels,
           group.engine().is_in_shutdown() ? 1 : 0);
  page.add("tensorcall_kept_values", "Values that this agent keeps for remote references.", labels,
           stats.kept_values);
  page.add("tensorcall_held_bytes", "Host memory of received tensors and of copies that wait to be sent.",
           labels, stats.held_bytes);
  for (const auto& [state, count] :
       {std::pair("queued", stats.queued_handlers), std::pair("running", stats.running_handlers),
        std::pair("waiting", stats.waiting_handlers)}) {
    page.add("tensorcall_handlers", "Handlers and continuations.", labels + "," + label("state", state),
             count);
  }
  for (const auto& [pool, bytes] :
       {std::pair("host", stats.host_pool_bytes), std::pair("shared", stats.shared_pool_bytes),
        std::pair("cuda", stats.cuda_pool_bytes)}) {
    page.add("tensorcall_pool_bytes", "Memory in the agent's pools.", labels + "," + label("pool", pool),
             bytes);
  }
}

}  // namespace

// Prometheus takes an empty label for a missing one.
std::string labels_of(const detail::Group& group, std::string_view name) {
  const std::string& own_group = group.options().group;
  return fmt::format("{},{}rank=\"{}\"", label("agent", name),
                     own_group.empty() ? "" : label("group", own_group) + ",", group.rank());
}

std::string metrics_page(std::span<const LabelledAgent> agents) {
  Exposition page;
  page.add("process_cpu_seconds_total", "The processor time that this process has used.", "",
           core::cpu_seconds());
  page.add("process_resident_memory_bytes", "The resident memory of this process.", "",
           core::resident_bytes());
  for (const auto& [group, labels] : agents) expose_agent(page, *group, labels);
  return page.text();
}

}  // namespace tensorcall::agents
