#include "bench/harness/server_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <stdexcept>

#include "bench/harness/harness.h"
#include "cli/system.h"

namespace tensorcall::bench {
namespace {

using cli::check;
using cli::Descriptor;

// A new image and not a bare fork, since the client's libraries may have started threads already.
pid_t spawn(const std::string& scenario, std::size_t bytes, const Descriptor& output) {
  const std::string program = std::filesystem::read_symlink("/proc/self/exe");
  const std::string size = std::to_string(bytes);
  const pid_t client = ::getpid();
  const pid_t server = check(::fork(), "fork");
  if (server != 0) return server;

  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() == client && ::dup2(output.get(), STDOUT_FILENO) >= 0) {
    ::execl(program.c_str(), program.c_str(), "--serve", scenario.c_str(), "--bytes", size.c_str(), nullptr);
  }
  ::_exit(1);
}

}  // namespace

// An address is far below PIPE_BUF, so one write here is one read in the client.
void announce(const std::string& address) {
  check(::write(STDOUT_FILENO, address.data(), address.size()), "write");
}

ServerProcess::ServerProcess(const std::string& scenario, std::size_t bytes) {
  std::array<int, 2> ends{};
  check(::pipe2(ends.data(), O_CLOEXEC), "pipe2");
  const Descriptor input(ends[0]);
  pid_ = spawn(scenario, bytes, Descriptor(ends[1]));

  std::array<char, 256> text{};
  const ssize_t size = ::read(input.get(), text.data(), text.size());
  if (size <= 0) {
    end();
    throw std::runtime_error("the server exited before it listened");
  }
  address_.assign(text.data(), static_cast<std::size_t>(size));
}

ServerProcess::~ServerProcess() { end(); }

void ServerProcess::end() const {
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

}  // namespace tensorcall::bench
