// The ranks stay in the launcher's process group, so a terminal treats the job as one program: ranks read
// and write it, and Ctrl-Z suspends them all. To stop them, the launcher walks its process tree instead.
#include "cli/run/launch.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include <fmt/format.h>

#include <tensorcall/detail/escaping.h>

#include "cli/run/job_environment.h"
#include "cli/run/labelled_output.h"
#include "cli/run/process_tree.h"
#include "cli/run/signal_queue.h"
#include "cli/run/supervisor.h"
#include "cli/run/system.h"

namespace tensorcall::cli {
namespace {

// A shell's statuses.
constexpr int kNotExecutable = 126;
constexpr int kNotFound = 127;
constexpr int kSignalBase = 128;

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
  explicit Launcher(const Job& job)
      : job_(job),
        output_(job.label ? std::make_unique<LabelledOutput>(job.ranks) : nullptr),
        environment_(job),
        restarts_(static_cast<std::size_t>(job.ranks)) {}
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;
  ~Launcher() {
    if (!ranks_.empty()) kill_all();
  }

  int run() {
    std::optional<Failure> failure;
    for (int rank = 0; rank < job_.ranks && !failure; ++rank) failure = start(rank);
    while (!ranks_.empty() && !failure) failure = handle(*next_signal(Clock::time_point::max()));
    if (failure) {
      report(failure->reason);
      terminate_all(failure->ctrl_c);
      kill_all();
    }
    const int output_status = output_ ? finish_output() : 0;
    return failure ? failure->status : output_status;
  }

 private:
  using Clock = SignalQueue::Clock;

  struct Exit {
    int rank;
    int wait_status;
  };

  void report(const std::string& event) {
    const std::string line = fmt::format("tensorcall: {}\n", detail::escaped(event));
    if (output_) return output_->report(line);
    std::fputs(line.c_str(), stderr);
  }

  // Passes the ranks' output on meanwhile. Empty once the deadline has passed.
  std::optional<siginfo_t> next_signal(Clock::time_point deadline) {
    std::optional<siginfo_t> signal = output_ ? std::nullopt : signals_.next_before(deadline);
    while (output_ && !signal && Clock::now() < deadline) {
      output_->relay(signals_.descriptor(), deadline);
      signal = signals_.take();
    }
    if (signal && signal->si_signo != SIGCHLD) was_signalled_ = true;
    return signal;
  }

  std::optional<Failure> start(int rank) {
    // Carries errno if exec fails, and is closed by an exec that succeeds.
    std::array<int, 2> pipe{};
    check(pipe2(pipe.data(), O_CLOEXEC), "cannot start a rank");
    const Descriptor reader(pipe[0]);
    {
      const Descriptor writer(pipe[1]);
      std::optional<LabelledOutput::Pipes> pipes;
      if (output_) pipes.emplace(*output_, rank);
      const pid_t pid = check(fork(), "cannot start a rank");
      if (pid == 0) become_rank(rank, pipes, writer.get());
      ranks_[pid] = rank;
    }
    int error = 0;
    if (read(reader.get(), &error, sizeof error) <= 0) return std::nullopt;
    return Failure{error == ENOENT ? kNotFound : kNotExecutable,
                   fmt::format("cannot run '{}': {}", job_.command.front(), std::strerror(error))};
  }

  [[noreturn]] void become_rank(int rank, const std::optional<LabelledOutput::Pipes>& pipes,
                                int error_pipe) const noexcept {
    die_with(launcher_);
    if (restarts_[rank] == job_.max_restarts || fork_under_supervisor(signals_, error_pipe)) {
      if (pipes) pipes->install();
      signals_.release();
      for (const auto& [name, value] : environment_.of_rank(rank, restarts_[rank]))
        setenv(name.c_str(), value.c_str(), 1);
      std::vector<char*> argv;
      argv.reserve(job_.command.size() + 1);
      for (const std::string& word : job_.command) argv.push_back(const_cast<char*>(word.c_str()));
      argv.push_back(nullptr);
      execvp(argv.front(), argv.data());
    }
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
    std::vector<Exit> failed = reap(signal.si_pid);
    std::ranges::copy(reap(-1), std::back_inserter(failed));
    for (const Exit& each : failed) {
      if (auto failure = unless_restartable(each)) return failure;
    }
    for (const auto [rank, wait_status] : failed) {
      report(fmt::format("{}; restart {} of {}", rank_failure(rank, wait_status).reason, ++restarts_[rank],
                         job_.max_restarts));
      if (auto failure = start(rank)) return failure;
    }
    return std::nullopt;
  }

  std::optional<Failure> unless_restartable(const Exit& exit) const {
    Failure failure = rank_failure(exit.rank, exit.wait_status);
    if (restarts_[exit.rank] == job_.max_restarts) {
      if (job_.max_restarts > 0) failure.reason += ", and has no restart left";
    } else if (has_rank_zero_finished_) {
      failure.reason += ", and is not restarted: only rank 0 takes members in, and it has finished";
    } else {
      return std::nullopt;
    }
    return failure;
  }

  // Reaps the children that `which` selects and that have ended. Returns the ranks among them that failed.
  std::vector<Exit> reap(pid_t which) {
    std::vector<Exit> failed;
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(which, &status, WNOHANG)) > 0;) {
      const auto rank = ranks_.extract(pid);
      if (!rank) continue;
      if (output_) output_->drain(rank.mapped());
      if (status != 0) failed.push_back({rank.mapped(), status});
      if (status == 0 && rank.mapped() == 0) has_rank_zero_finished_ = true;
    }
    return failed;
  }

  // Like any program, this waits for a slow reader such as a pager, unless it is told to stop. Returns a
  // status.
  int finish_output() {
    output_->close();
    const auto deadline = was_signalled_ ? Clock::now() + kGrace : Clock::time_point::max();
    while (!output_->is_flushed() && Clock::now() < deadline) {
      const auto signal = signals_.take();
      if (signal && signal->si_signo != SIGCHLD) return kSignalBase + signal->si_signo;
      output_->relay(signals_.descriptor(), deadline);
    }
    if (output_->error() == 0) return 0;
    report(fmt::format("cannot write the ranks' output: {}", std::strerror(output_->error())));
    return EXIT_FAILURE;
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
    const auto deadline = Clock::now() + kGrace;
    while (!survivors().empty()) {
      const auto signal = next_signal(deadline);
      if (!signal) return report(fmt::format("killing what still runs after {} s", kGrace.count()));
      // Not SIGTERM or SIGHUP, which `timeout` and a closing terminal deliver twice.
      if (signal->si_signo == SIGINT) return report("interrupted; killing the job");
    }
  }

  // Repeats, since a process may fork just before it is killed. Gives up on those that cannot be killed.
  void kill_all() {
    const auto deadline = Clock::now() + kGrace;
    for (auto pids = survivors(); !pids.empty(); pids = survivors()) {
      for (const pid_t pid : pids) kill(pid, SIGKILL);
      if (!next_signal(deadline)) return report(fmt::format("process {} has not ended", *pids.begin()));
    }
  }

  const Job& job_;
  const pid_t launcher_ = getpid();
  // Null unless the output is labelled.
  const std::unique_ptr<LabelledOutput> output_;
  const JobEnvironment environment_;
  const SignalQueue signals_;
  const ProcessTree tree_;
  // The ranks that are not yet reaped, by their process or that of their supervisor.
  std::map<pid_t, int> ranks_;
  // By rank.
  std::vector<int> restarts_;
  bool has_rank_zero_finished_ = false;
  bool was_signalled_ = false;
};

}  // namespace

int launch(const Job& job) { return Launcher(job).run(); }

}  // namespace tensorcall::cli
