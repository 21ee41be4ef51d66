#include "cli/run/supervisor.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "cli/run/process_tree.h"

namespace tensorcall::cli {
namespace {

// A rank must see its pipe break when the launcher closes the other end, of which this has a copy.
void close_inherited_descriptors() {
  std::vector<int> descriptors;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", error))
    descriptors.push_back(std::stoi(entry.path().filename()));
  for (const int fd : descriptors) {
    if (fd > STDERR_FILENO) close(fd);
  }
}

std::set<pid_t> leftovers_in(const ProcessTree& tree) {
  while (waitpid(-1, nullptr, WNOHANG) > 0) continue;
  return tree.members();
}

// Any other signal than SIGCHLD means that the launcher is stopping the job, and these processes with it.
void stop_leftovers(const ProcessTree& tree, const SignalQueue& signals) {
  for (const int signal : {SIGTERM, SIGKILL}) {
    const auto deadline = SignalQueue::Clock::now() + kGrace;
    bool is_first = true;
    for (auto pids = leftovers_in(tree); !pids.empty(); pids = leftovers_in(tree)) {
      // SIGKILL is repeated, since a process may fork just before it is killed.
      if (std::exchange(is_first, false) || signal == SIGKILL) {
        for (const pid_t pid : pids) kill(pid, signal);
      }
      const auto next = signals.next_before(deadline);
      if (!next) break;
      if (next->si_signo != SIGCHLD) return;
    }
  }
}

[[noreturn]] void end_with(int status) {
  if (WIFEXITED(status)) _exit(WEXITSTATUS(status));
  // The only core dump should be the rank's.
  prctl(PR_SET_DUMPABLE, 0);
  std::signal(WTERMSIG(status), SIG_DFL);
  sigset_t only{};
  sigemptyset(&only);
  sigaddset(&only, WTERMSIG(status));
  sigprocmask(SIG_UNBLOCK, &only, nullptr);
  std::raise(WTERMSIG(status));
  _exit(EXIT_FAILURE);
}

[[noreturn]] void supervise(pid_t rank, const ProcessTree& tree, const SignalQueue& signals) {
  int status = 0;
  for (pid_t ended = 0; ended != rank;) ended = waitpid(-1, &status, 0);
  bool is_job_stopping = false;
  while (const auto signal = signals.take()) is_job_stopping |= signal->si_signo != SIGCHLD;
  if (status != 0 && !is_job_stopping) stop_leftovers(tree, signals);
  end_with(status);
}

}  // namespace

bool fork_under_supervisor(const SignalQueue& signals, int error_pipe) noexcept {
  const ProcessTree tree;
  const pid_t supervisor = getpid();
  const pid_t rank = fork();
  if (rank == 0) die_with(supervisor);
  if (rank <= 0) return rank == 0;
  close(error_pipe);
  close_inherited_descriptors();
  supervise(rank, tree, signals);
}

}  // namespace tensorcall::cli
