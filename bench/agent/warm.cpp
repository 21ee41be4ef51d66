// The share of warm 8-byte echoes in which a side's thread visits the heap or the kernel.
#include <sched.h>
#include <sys/prctl.h>
#include <ucontext.h>

#include <csignal>
#include <stdexcept>

#include "bench/agent/scenarios.h"
#include "cli/run/system.h"

#ifdef __x86_64__

namespace {

thread_local constinit bool has_allocated = false;
// While this blocks, the kernel turns the thread's next system call into SIGSYS.
thread_local constinit volatile char gate = SYSCALL_DISPATCH_FILTER_ALLOW;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): glibc's own name
extern "C" void* __libc_malloc(std::size_t size);

extern "C" [[gnu::visibility("default")]] void* malloc(std::size_t size) noexcept {
  has_allocated = true;
  return __libc_malloc(size);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace tensorcall::bench {
namespace {

// Opens the gate, and steps back so that the system call is made again.
void on_system_call(int /*signal*/, siginfo_t* /*info*/, void* context) {
  constexpr int kInstructionBytes = 2;
  gate = SYSCALL_DISPATCH_FILTER_ALLOW;
  static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_RIP] -= kInstructionBytes;
}

// Looks at what the current thread has done between one lap and the next. The signal slows a system call, and
// the library reacts to slow ones, so only some laps are looked at.
struct Laps {
  static constexpr int kOneIn = 13;

  void lap() {
    thread_local const bool is_watched = watch_this_thread();
    if (turn == 1 && is_watched) {
      ++count;
      allocating += has_allocated ? 1 : 0;
      in_kernel += gate == SYSCALL_DISPATCH_FILTER_ALLOW ? 1 : 0;
    }
    has_allocated = false;
    gate = turn == 0 ? SYSCALL_DISPATCH_FILTER_BLOCK : SYSCALL_DISPATCH_FILTER_ALLOW;
    turn = (turn + 1) % kOneIn;
  }

  // The percentages since the last time.
  std::vector<double> take() {
    gate = SYSCALL_DISPATCH_FILTER_ALLOW;
    const Laps laps = std::exchange(*this, {});
    return {100 * laps.allocating / laps.count, 100 * laps.in_kernel / laps.count};
  }

  static bool watch_this_thread() {
    struct sigaction action {};
    action.sa_sigaction = on_system_call;
    action.sa_flags = SA_SIGINFO;
    cli::check(::sigaction(SIGSYS, &action, nullptr), "sigaction");
    sigset_t signals{};
    ::sigaddset(&signals, SIGSYS);
    ::pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
    cli::check(::prctl(PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON, 0, 0, &gate), "syscall dispatch");
    return true;
  }

  int turn = 0;
  double count = 0;
  double allocating = 0;
  double in_kernel = 0;
};

void check_that_laps_see() {
  Laps laps;
  laps.lap();
  // The library allocates through the same operator.
  void* volatile block = ::operator new(1);
  ::operator delete(block);
  ::sched_yield();
  laps.lap();
  if (laps.take() != std::vector<double>{100, 100})
    throw std::runtime_error("an allocation or a system call went unseen");
}

void serve_watched(ProcessGroupAgent& agent, std::size_t /*bytes*/) {
  const auto laps = std::make_shared<Laps>();
  agent.serve("take", [laps] { return laps->take(); });
  agent.serve("echo", [laps, own = Stamp()](const Tensor& request) mutable {
    laps->lap();
    answer_echo(request.buffer().bytes(), own);
    return Tensor::view(own.data(), {own.size()});
  });
}

Counters measure_watched(ProcessGroupAgent& agent, const Trial& trial) {
  const auto run = [&] {
    constexpr int kCallsPerLook = 1000;
    Laps laps;
    const Stamp request{};
    const auto end = std::chrono::steady_clock::now() + trial.duration;
    while (std::chrono::steady_clock::now() < end) {
      for (int call = 0; call < kCallsPerLook; ++call) {
        laps.lap();
        agent.call<Tensor>(kServer, "echo", Tensor::view(request.data(), {request.size()}));
      }
    }
    const std::vector<double> client = laps.take();
    const auto server = agent.call<std::vector<double>>(kServer, "take");
    return Counters{{"client_heap_percent", client[0]},
                    {"client_kernel_percent", client[1]},
                    {"server_heap_percent", server[0]},
                    {"server_kernel_percent", server[1]}};
  };
  check_that_laps_see();
  run();
  return run();
}

}  // namespace

std::vector<AgentScenario> warm_scenarios() {
  return {{"warm", "tensorcall", serve_watched, measure_watched, {sizeof(Stamp)}}};
}

}  // namespace tensorcall::bench

#else

std::vector<tensorcall::bench::AgentScenario> tensorcall::bench::warm_scenarios() { return {}; }

#endif
