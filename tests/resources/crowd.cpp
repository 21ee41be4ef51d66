// One of SIZE ranks, with default options, as an ordinary user has them: 1024 descriptors and no privileges.
// In a fixed group each calls all others. Rank 0 writes what that took to the file REPORT.

#include <dlfcn.h>
#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <fstream>
#include <latch>
#include <thread>
#include <vector>

#include "tests/resources/programs.h"

namespace tensorcall::test {
namespace {

using Clock = std::chrono::steady_clock;

// Over TCP.
constinit std::atomic<Int> writes{0};
constinit std::atomic<Int> bytes_written{0};

// The kernel holds only such a user to the limit on descriptors that are being passed.
void become_ordinary() {
  const rlimit limit{1024, 1024};
  require(::setrlimit(RLIMIT_NOFILE, &limit) == 0);
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> none{};
  require(::syscall(SYS_capset, &header, none.data()) == 0);
}

void call_everyone(ProcessGroupAgent& agent, int size, const std::string& transport) {
  std::vector<Future<int>> ranks(size);
  for (int rank = 0; rank < size; ++rank) ranks[rank] = agent.call_async<int>(rank, "rank");
  for (int rank = 0; rank < size; ++rank) {
    require(ranks[rank].get() == rank);
    PeerStats stats = agent.stats(rank);
    if (rank != agent.rank() && stats.transport != transport)
      throw std::runtime_error("a peer is reached over " + stats.transport + ": " +
                               stats.refusals[transport]);
  }
}

void await_size(const ProcessGroupAgent& agent, int size) {
  while (agent.world_size() != size) std::this_thread::sleep_for(2ms);
}

void run() {
  const int size = static_cast<int>(setting("SIZE"));
  const Options options = Options::from_env();
  std::vector<double> seconds;
  auto next_lap = [&, last = Clock::now()]() mutable {
    const auto now = Clock::now();
    seconds.push_back(std::chrono::duration<double>(now - std::exchange(last, now)).count());
  };

  std::latch may_leave(1);
  ProcessGroupAgent agent(options);
  agent.serve("rank", [&] { return agent.rank(); });
  agent.serve("leave", [&] { may_leave.count_down(); });
  agent.join();
  if (agent.rank() == 0) await_size(agent, size);
  next_lap();
  if (!options.elastic) {
    call_everyone(agent, size, options.transports.front());
  } else if (agent.rank() == 0) {
    for (int rank = 1; rank < size; ++rank) agent.call(rank, "leave");
  } else {
    may_leave.wait();
  }
  next_lap();
  if (options.elastic && agent.rank() == 0) await_size(agent, 1);
  agent.shutdown();
  next_lap();

  if (agent.rank() != 0) return;
  std::ofstream report(std::getenv("REPORT"));
  report << writes << ' ' << bytes_written;
  for (const double each : seconds) report << ' ' << each;
}

}  // namespace
}  // namespace tensorcall::test

using namespace tensorcall::test;

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] ssize_t sendmsg(int fd, const msghdr* message, int flags) {
  static const auto next = reinterpret_cast<decltype(&sendmsg)>(::dlsym(RTLD_NEXT, "sendmsg"));
  int family = AF_UNIX;
  socklen_t size = sizeof family;
  ::getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &size);
  const ssize_t written = next(fd, message, flags);
  if (family != AF_UNIX && written > 0) {
    ++writes;
    bytes_written += written;
  }
  return written;
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] ssize_t send(int fd, const void* data, size_t size, int flags) {
  iovec span{const_cast<void*>(data), size};
  const msghdr message{.msg_iov = &span, .msg_iovlen = 1};
  return ::sendmsg(fd, &message, flags);
}

int main() {
  become_ordinary();
  end_with_the_test();
  run();
}
