#include "tests/cuda/peer_process.h"

#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

namespace tensorcall::test {
namespace {

static_assert(std::is_trivially_copyable_v<Seat>);

std::vector<std::string> environment_with(const Variables& variables) {
  std::vector<std::string> entries;
  for (const auto& [name, value] : variables) entries.emplace_back(name).append("=").append(value);
  for (char** each = environ; *each != nullptr; ++each) {
    const std::string entry = *each;
    if (!variables.contains(entry.substr(0, entry.find('=')))) entries.push_back(entry);
  }
  return entries;
}

void serve(const Seat& seat) {
  Rank rank(seat);
  rank.agent().join();
  try {
    rank.agent().shutdown();
  } catch (const PeerLostError&) {
    // Some tests destroy rank 0.
  }
}

}  // namespace

int PeerProcess::run() {
  // A test that crashes must not leave a stopped process behind.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (Seat seat; ::recv(STDIN_FILENO, &seat, sizeof seat, 0) == sizeof seat;) {
    serve(seat);
    ::send(STDIN_FILENO, "!", 1, MSG_NOSIGNAL);
  }
  return testing::Test::HasFailure() ? 1 : 0;
}

PeerProcess::PeerProcess(const Variables& variables) {
  std::vector<std::string> entries = environment_with(variables);
  std::vector<char*> environment(entries.size() + 1);
  std::ranges::transform(entries, environment.begin(), [](std::string& each) { return each.data(); });
  std::string program = std::filesystem::read_symlink("/proc/self/exe");
  std::string flag(kFlag);
  const std::array<char*, 3> arguments{program.data(), flag.data(), nullptr};

  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw std::runtime_error("cannot make a socket pair");
  line_ = ends[0];
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  const int error =
      ::posix_spawn(&id_, program.c_str(), &actions, nullptr, arguments.data(), environment.data());
  ::posix_spawn_file_actions_destroy(&actions);
  ::close(ends[1]);
  if (error != 0) throw std::runtime_error("cannot start " + program);
}

PeerProcess::~PeerProcess() {
  ::close(line_);
  if (!is_alive()) return;
  int status = -1;
  ::waitpid(id_, &status, 0);
  EXPECT_EQ(status, 0) << "a peer process failed";
}

void PeerProcess::take(const Seat& seat) const { ::send(line_, &seat, sizeof seat, MSG_NOSIGNAL); }

bool PeerProcess::await_leaving() const {
  const timeval wait_limit{.tv_sec = std::chrono::duration_cast<std::chrono::seconds>(kWaitLimit).count()};
  ::setsockopt(line_, SOL_SOCKET, SO_RCVTIMEO, &wait_limit, sizeof wait_limit);
  char byte = 0;
  return ::recv(line_, &byte, 1, 0) == 1;
}

void PeerProcess::stop() const {
  ASSERT_TRUE(is_alive());
  ::kill(id_, SIGSTOP);
  ::waitpid(id_, nullptr, WUNTRACED);
}

void PeerProcess::resume() const {
  if (is_alive()) ::kill(id_, SIGCONT);
}

void PeerProcess::kill() {
  if (!is_alive()) return;
  ::kill(id_, SIGKILL);
  ::waitpid(std::exchange(id_, 0), nullptr, 0);
}

}  // namespace tensorcall::test
