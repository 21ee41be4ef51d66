// The ranks stay in the launcher's process group, so a terminal treats the job as one program: ranks read
// and write it, and Ctrl-Z suspends them all. To stop them, the launcher walks its process tree instead.
#include "cli/run/launch.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <optional>
#include <set>

#include <fmt/format.h>

#include <tensorcall/detail/escaping.h>

#include "cli/run/job_environment.h"
#include "cli/run/process_tree.h"
#include "cli/run/signal_queue.h"
#include "cli/run/system.h"

namespace tensorcall::cli {
namespace {

constexpr std::chrono::seconds kGrace{3};

// A shell's statuses.
constexpr int kNotExecutable = 126;
constexpr int kNotFound = 127;
constexpr int kSignalBase = 128;

void report(const std::string& event) {
  std::fputs(fmt::format("tensorcall: {}\n", detail::escaped(event)).c_str(), stderr);
}

std::string describe_signal(int signal) { return fmt::format("signal {} ({})", signal, strsignal(signal)); }

// Why a job must stop.
struct Failure {
  int status;
  std::string reason;
  // The terminal has sent SIGINT to the whole process group.
  bool ctrl_c = false;
};

Failure rank_failure(int rank, int wait_status) {
  if (WIFSIGNALED(wait_status)) {
    const int signal = WTERMSIG(wait_status);
    return {kSignalBase + signal, fmt::format("rank {} was killed by {}", rank, describe_signal(signal))};
  }
  const int status = WEXITSTATUS(wait_status);
  return {status, fmt::format("rank {} exited with status {}", rank, status)};
}

class Launcher {
 public:
  explicit Launcher(const Job& job) : job_(job), environment_(job) {}
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;
  ~Launcher() {
    if (!ranks_.empty()) kill_all();
  }

  int run() {
    std::optional<Failure> failure;
    for (int rank = 0; rank < job_.ranks && !failure; ++rank) failure = start(rank);
    while (!ranks_.empty() && !failure) failure = handle(signals_.next());
    if (!failure) return 0;

    report(failure->reason);
    terminate_all(failure->ctrl_c);
    kill_all();
    return failure->status;
  }

 private:
  std::optional<Failure> start(int rank) {
    // Carries errno if exec fails, and is closed by an exec that succeeds.
    std::array<int, 2> pipe{};
    check(pipe2(pipe.data(), O_CLOEXEC), "cannot start a rank");
    const Descriptor reader(pipe[0]);
    {
      const Descriptor writer(pipe[1]);
      const pid_t pid = check(fork(), "cannot start a rank");
      if (pid == 0) become_rank(rank, writer.get());
      ranks_[pid] = rank;
    }
    int error = 0;
    if (read(reader.get(), &error, sizeof error) <= 0) return std::nullopt;
    return Failure{error == ENOENT ? kNotFound : kNotExecutable,
                   fmt::format("cannot run '{}': {}", job_.command.front(), std::strerror(error))};
  }

  [[noreturn]] void become_rank(int rank, int error_pipe) const noexcept {
    // The launcher may have died before the request took effect.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != launcher_) _exit(EXIT_FAILURE);

    signals_.release();
    for (const auto& [name, value] : environment_.of_rank(rank)) setenv(name.c_str(), value.c_str(), 1);
    std::vector<char*> argv;
    argv.reserve(job_.command.size() + 1);
    for (const std::string& word : job_.command) argv.push_back(const_cast<char*>(word.c_str()));
    argv.push_back(nullptr);
    execvp(argv.front(), argv.data());

    const int error = errno;
    [[maybe_unused]] const auto written = write(error_pipe, &error, sizeof error);
    _exit(kNotFound);
  }

  std::optional<Failure> handle(const siginfo_t& signal) {
    if (signal.si_signo != SIGCHLD) {
      return Failure{kSignalBase + signal.si_signo, "received " + describe_signal(signal.si_signo),
                     signal.si_signo == SIGINT && signal.si_code == SI_KERNEL};
    }
    // When one rank's death brings down others, their signals merge into the first, which names the cause.
    const auto first = reap(signal.si_pid);
    const auto later = reap(-1);
    return first ? first : later;
  }

  // Reaps the children that `which` selects and that have ended. Returns the first failure among the ranks.
  std::optional<Failure> reap(pid_t which) {
    std::optional<Failure> failure;
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(which, &status, WNOHANG)) > 0;) {
      const auto rank = ranks_.extract(pid);
      if (rank && status != 0 && !failure) failure = rank_failure(rank.mapped(), status);
    }
    return failure;
  }

  std::set<pid_t> survivors() {
    reap(-1);
    std::set<pid_t> pids = tree_.members();
    for (const auto& [pid, rank] : ranks_) pids.insert(pid);
    return pids;
  }

  // Returns when all have ended, when the grace is over, or when the user insists.
  void terminate_all(bool ctrl_c) {
    for (const pid_t pid : survivors()) {
      // SIGTERM on top of Ctrl-C would cut short a rank's clean-up, such as Python's `finally` blocks.
      if (!ctrl_c || getpgid(pid) != getpgrp()) kill(pid, SIGTERM);
    }
    const auto deadline = SignalQueue::Clock::now() + kGrace;
    while (!survivors().empty()) {
      const auto signal = signals_.next_before(deadline);
      if (!signal) return report(fmt::format("killing what still runs after {} s", kGrace.count()));
      // Not SIGTERM or SIGHUP, which `timeout` and a closing terminal deliver twice.
      if (signal->si_signo == SIGINT) return report("interrupted; killing the job");
    }
  }

  // Repeats, since a process may fork just before it is killed. Gives up on those that cannot be killed.
  void kill_all() {
    const auto deadline = SignalQueue::Clock::now() + kGrace;
    for (auto pids = survivors(); !pids.empty(); pids = survivors()) {
      for (const pid_t pid : pids) kill(pid, SIGKILL);
      if (!signals_.next_before(deadline))
        return report(fmt::format("process {} has not ended", *pids.begin()));
    }
  }

  const Job& job_;
  const pid_t launcher_ = getpid();
  const JobEnvironment environment_;
  const SignalQueue signals_;
  const ProcessTree tree_;
  // The ranks that are not yet reaped, by process.
  std::map<pid_t, int> ranks_;
};

}  // namespace

int launch(const Job& job) { return Launcher(job).run(); }

}  // namespace tensorcall::cli
