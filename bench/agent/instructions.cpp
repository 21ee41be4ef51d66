// The instructions that each side runs for a warm 8-byte echo over shm, without those of empty polls.
//
// A processor's counter is read at every call, and the fewest count. That is a call in which an interrupt
// held the thread up for so long that its first poll found the next message. Without a counter, one side at a
// time runs under callgrind. That makes it so much slower than its peer that every first poll finds a
// message.
#include <linux/perf_event.h>
#include <sys/syscall.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <limits>
#include <sstream>
#include <stdexcept>

#include <fmt/core.h>

#include "bench/agent/group.h"
#include "bench/harness/child_process.h"
#include "cli/bench/tensor_echo.h"

// callgrind writes a profile whenever a thread enters this function.
extern "C" [[gnu::noinline]] void tensorcall_bench_end_batch() { asm volatile(""); }

namespace tensorcall::bench {
namespace {

namespace fs = std::filesystem;

constexpr const char* kName = "instructions/shm/tensorcall";
constexpr int kBatches = 12;
constexpr int kCallsPerBatch = 1000;
// Enough for some hundred timer interrupts.
constexpr int kCountedCalls = 500'000;
constexpr std::int64_t kNone = std::numeric_limits<std::int64_t>::max();

// Counts the calling thread outside the kernel. The result is negative if the machine has no such counter.
int open_counter() {
  perf_event_attr event{};
  event.size = sizeof event;
  event.type = PERF_TYPE_HARDWARE;
  event.config = PERF_COUNT_HW_INSTRUCTIONS;
  event.pinned = 1;
  event.exclude_kernel = 1;
  event.exclude_hv = 1;
  return static_cast<int>(::syscall(SYS_perf_event_open, &event, 0, -1, -1, PERF_FLAG_FD_CLOEXEC));
}

bool has_counter() { return cli::Descriptor(open_counter()).get() >= 0; }

bool has_valgrind() {
  const char* const path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (::access((fs::path(folder) / "valgrind").c_str(), X_OK) == 0) return true;
  }
  return false;
}

// Marks each call of one side. One thread at a time may use it.
class Marks {
 public:
  explicit Marks(bool is_counting) : is_counting_(is_counting) {}

  void mark() {
    ++calls_;
    if (is_counting_) {
      read_counter();
    } else if (calls_ % kCallsPerBatch == 0) {
      tensorcall_bench_end_batch();
    }
  }

  std::int64_t fewest() const { return fewest_; }

 private:
  void read_counter() {
    thread_local const cli::Descriptor counter(cli::check(open_counter(), "perf_event_open"));
    thread_local std::int64_t last_count = 0;
    thread_local int last_call = -1;
    std::int64_t count = 0;
    if (::read(counter.get(), &count, sizeof count) != sizeof count)
      throw std::runtime_error("another program has taken the processor's instruction counter");
    // Only a thread that has had two calls in a row has seen a whole one.
    if (last_call + 1 == calls_) fewest_ = std::min(fewest_, count - last_count);
    last_count = count;
    last_call = calls_;
  }

  bool is_counting_;
  int calls_ = 0;
  std::int64_t fewest_ = kNone;
};

void serve_marked(Marks& marks) {
  run_server(1, "shm", [&](ProcessGroupAgent& agent, const std::string& address) {
    agent.serve("fewest", [&] { return marks.fewest(); });
    agent.serve("echo", [&marks, own = Stamp()](const Tensor& request) mutable {
      marks.mark();
      answer_echo(request.buffer().bytes(), own);
      return Tensor::view(own.data(), {own.size()});
    });
    announce(address);
  });
}

// Announces both sides' fewest instructions when it is done.
void call_marked(Marks& marks, int calls, int port) {
  ProcessGroupAgent agent(member_options(1, 1, "shm", port));
  agent.join();
  std::atomic<std::uint64_t> answered = 0;
  Meter meter(answered);
  for (int call = 0; call < calls; ++call) {
    marks.mark();
    call_small_echo(agent, kServer, meter);
  }
  const auto server = agent.call<std::int64_t>(kServer, "fewest");
  agent.shutdown();
  announce(fmt::format("{} {}", marks.fewest(), server));
}

// The arguments are the method and, for the client, the server's address.
void run_side(const std::vector<std::string>& with) {
  const bool is_counting = with.at(0) == "counter";
  Marks marks(is_counting);
  if (with.size() == 1) return serve_marked(marks);
  call_marked(marks, is_counting ? kCountedCalls : kBatches * kCallsPerBatch, std::stoi(with[1]));
}

using Command = std::vector<std::string>;

std::string run_pair(const char* method, const Command& around_client, const Command& around_server) {
  const ChildProcess server({"--assist", kName, "--with", method}, around_server);
  return ChildProcess({"--assist", kName, "--with", method, server.address()}, around_client).address();
}

Counters measure_with_counter() {
  std::int64_t client = kNone;
  std::int64_t server = kNone;
  std::istringstream(run_pair("counter", {}, {})) >> client >> server;
  if (server == kNone) throw std::runtime_error("no thread of the server had two calls in a row");
  return {{"client_instructions", static_cast<double>(client)},
          {"server_instructions", static_cast<double>(server)}};
}

class TemporaryFolder {
 public:
  TemporaryFolder() : path_(fs::temp_directory_path() / "tensorcall-bench-XXXXXX") {
    if (::mkdtemp(path_.data()) == nullptr) cli::check(-1, "mkdtemp");
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

double instructions_in(const std::string& profile) {
  constexpr std::string_view kTotals = "totals:";
  std::ifstream file(profile);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(kTotals)) return std::stod(line.substr(kTotals.size()));
  }
  throw std::runtime_error("callgrind has written no totals to " + profile);
}

// The cheapest batch counts, since it is the one in which the peer kept the side waiting least.
double measure_under_callgrind(const std::string& side, const Trial& trial) {
  const TemporaryFolder folder;
  const std::string stem = folder.path() + "/profile";
  const fs::path slow_clock = fs::read_symlink("/proc/self/exe").parent_path() / "../lib/libslow_clock.so";
  const Command callgrind = {"env",
                             "LD_PRELOAD=" + slow_clock.string(),
                             "valgrind",
                             "--tool=callgrind",
                             "--quiet",
                             "--vgdb=no",
                             "--fair-sched=yes",
                             "--dump-before=tensorcall_bench_end_batch",
                             "--callgrind-out-file=" + stem};
  run_pair("callgrind", side == "client" ? callgrind : Command(), side == "server" ? callgrind : Command());

  std::map<double, std::string> profiles;
  // The first one includes the start of the program.
  for (int batch = 2; batch <= kBatches; ++batch) {
    const std::string profile = fmt::format("{}.{}", stem, batch);
    profiles.emplace(instructions_in(profile), profile);
  }
  const auto& [fewest, profile] = *profiles.begin();
  if (!trial.profiles.empty()) {
    fs::copy_file(profile, fs::path(trial.profiles) / ("callgrind.out." + side),
                  fs::copy_options::overwrite_existing);
  }
  return fewest / kCallsPerBatch;
}

// Returns no counters if there is no way to count.
Counters measure_instructions(const Trial& trial) {
  if (trial.profiles.empty() && has_counter()) return measure_with_counter();
  if (!has_valgrind()) return {};
  return {{"client_instructions", measure_under_callgrind("client", trial)},
          {"server_instructions", measure_under_callgrind("server", trial)}};
}

}  // namespace

Scenario instructions_scenario() {
  return {.name = kName, .measure = measure_instructions, .sizes = {sizeof(Stamp)}, .assist = run_side};
}

}  // namespace tensorcall::bench
