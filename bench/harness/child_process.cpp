#include "bench/harness/child_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <stdexcept>

#include "bench/harness/harness.h"
#include "cli/run/system.h"

namespace tensorcall::bench {
namespace {

using cli::check;
using cli::Descriptor;

// A new image and not a bare fork, since this process's libraries may have started threads already.
pid_t spawn(const std::vector<std::string>& arguments, std::vector<std::string> command,
            const Descriptor& output) {
  command.push_back(std::filesystem::read_symlink("/proc/self/exe"));
  command.insert(command.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  const pid_t parent = ::getpid();
  const pid_t child = check(::fork(), "fork");
  if (child != 0) return child;

  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() == parent && ::dup2(output.get(), STDOUT_FILENO) >= 0) ::execvp(argv[0], argv.data());
  ::_exit(1);
}

}  // namespace

// An address is far below PIPE_BUF, so one write here is one read in the client.
void announce(const std::string& address) {
  check(::write(STDOUT_FILENO, address.data(), address.size()), "write");
}

ChildProcess::ChildProcess(const std::vector<std::string>& arguments, std::vector<std::string> wrapper) {
  std::array<int, 2> ends{};
  check(::pipe2(ends.data(), O_CLOEXEC), "pipe2");
  const Descriptor input(ends[0]);
  pid_ = spawn(arguments, std::move(wrapper), Descriptor(ends[1]));

  std::array<char, 256> text{};
  const ssize_t size = ::read(input.get(), text.data(), text.size());
  if (size <= 0) {
    end();
    throw std::runtime_error("a child process exited before it was ready");
  }
  address_.assign(text.data(), static_cast<std::size_t>(size));
}

ChildProcess::~ChildProcess() { end(); }

bool ChildProcess::has_exited() const {
  siginfo_t info{};
  check(::waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT), "waitid");
  return info.si_pid != 0;
}

void ChildProcess::end() const {
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

}  // namespace tensorcall::bench
