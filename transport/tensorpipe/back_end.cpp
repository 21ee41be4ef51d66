#include "transport/tensorpipe/back_end.h"

#include <sys/socket.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include <tensorcall/error.h>

#include "core/os/system.h"

namespace tensorcall::transport::pipes {
namespace {

// Threads inherit the mask. TensorPipe's write to closed sockets without MSG_NOSIGNAL.
class SignalsBlocked {
 public:
  SignalsBlocked() noexcept {
    sigset_t all;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { ::pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

// TensorPipe aborts if it cannot open one, so others that are opened meanwhile need room too.
void require_spare_descriptors() {
  std::vector<core::Descriptor> spares(64);
  for (core::Descriptor& spare : spares) {
    spare = core::Descriptor::socket(AF_UNIX, SOCK_STREAM);
    core::check(spare.get(), "too few descriptors are left");
  }
}

}  // namespace

Loops::~Loops() {
  for (const auto& context : contexts) context->join();
}

std::shared_ptr<Loops> BackEnd::acquire() {
  const std::lock_guard lock(mutex_);
  require_spare_descriptors();
  if (kind_.check) kind_.check();
  if (auto running = loops_.lock()) return running;
  const SignalsBlocked blocked;
  auto loops = std::make_shared<Loops>();
  while (std::ssize(loops->contexts) < std::max(kind_.lanes, 1)) {
    loops->contexts.push_back(kind_.create());
    if (!loops->contexts.back()->isViable()) throw Error("TensorPipe finds it not viable");
  }
  loops_ = loops;
  return loops;
}

// A lane's thread is busy while a tensor moves, and most cores must be left to the program. Even on two
// cores, two lanes are a third faster than one.
BackEnd::Kind multiplexed_tcp() {
  const int cores = static_cast<int>(std::thread::hardware_concurrency());
  return {"uv", &tensorpipe::transport::uv::create, std::clamp(cores / 4, 2, 4)};
}

}  // namespace tensorcall::transport::pipes
