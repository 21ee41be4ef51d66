#include "transport/lanes/lane_threads.h"

#include <sched.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>

#include "core/os/yielder.h"

namespace tensorcall::transport::lanes {
namespace {

constexpr int kMillisecondsPerRetry = 10;

// Paces `Lane::retry_unsent` for one thread's lanes.
class RetryTimer {
 public:
  void on_step() noexcept { may_have_unsent_ = true; }

  // Retries if that is due, and returns the timeout for `poll`.
  int run(const std::vector<std::shared_ptr<Lane>>& lanes) noexcept {
    if (core::Clock::now() >= next_) {
      next_ = core::after(std::chrono::milliseconds(kMillisecondsPerRetry));
      may_have_unsent_ = false;
      for (const auto& lane : lanes) may_have_unsent_ |= lane->retry_unsent();
    }
    return may_have_unsent_ ? kMillisecondsPerRetry : -1;
  }

 private:
  core::Time next_;
  bool may_have_unsent_ = false;
};

long most_lanes() noexcept {
  rlimit descriptors{};
  ::getrlimit(RLIMIT_NOFILE, &descriptors);
  return static_cast<long>(std::min<rlim_t>(descriptors.rlim_cur / 8, 256));
}

int most_lane_threads() noexcept {
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? std::min(CPU_COUNT(&cores), 16) : 1;
}

}  // namespace

LaneThread::~LaneThread() {
  wake();
  if (thread_.joinable()) thread_.join();
}

void LaneThread::add(std::shared_ptr<Lane> lane) {
  const std::lock_guard lock(mutex_);
  if (!bell_) {
    if (thread_.joinable()) thread_.join();
    core::Descriptor bell(core::check(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot make an eventfd"));
    thread_ = std::thread([this, descriptor = bell.get()] { run(descriptor); });
    bell_ = std::move(bell);
  }
  lanes_.push_back(std::move(lane));
  ::eventfd_write(bell_.get(), 1);
}

void LaneThread::wake() noexcept {
  const std::lock_guard lock(mutex_);
  if (bell_) ::eventfd_write(bell_.get(), 1);
}

std::size_t LaneThread::load() noexcept {
  const std::lock_guard lock(mutex_);
  return lanes_.size();
}

// Returns whether there are any.
bool LaneThread::update(std::vector<std::shared_ptr<Lane>>& own) noexcept {
  const std::lock_guard lock(mutex_);
  std::erase_if(lanes_, [](const auto& lane) { return lane->state() == Lane::State::ended; });
  own = lanes_;
  if (lanes_.empty()) bell_ = {};
  return !lanes_.empty();
}

// Each lane that is ready gets one step in a round.
void LaneThread::run(int bell) noexcept {
  ::pthread_setname_np(::pthread_self(), "tc-lane");
  sigset_t all;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
  RetryTimer retries;
  core::Yielder yielder;
  for (std::vector<std::shared_ptr<Lane>> lanes; update(lanes);) {
    std::vector<pollfd> wanted(lanes.size(), {.fd = -1, .revents = POLLIN});
    wanted.push_back({.fd = bell, .events = POLLIN});
    std::vector<bool> has_more(lanes.size());
    for (bool has_changed = false; !has_changed;) {
      for (std::size_t i = 0; i != lanes.size(); ++i) {
        if (has_more[i] || wanted[i].revents != 0) {
          has_more[i] = lanes[i]->step(wanted[i]);
          retries.on_step();
          // On busy cores, a small call would otherwise wait out this thread's time slice.
          if (const core::Time now = core::Clock::now(); yielder.may_yield(now)) yielder.yield(now);
        }
        has_changed = has_changed || lanes[i]->state() == Lane::State::ended;
      }
      const bool is_busy = has_changed || std::ranges::find(has_more, true) != has_more.end();
      const int timeout = retries.run(lanes);
      ::poll(wanted.data(), wanted.size(), is_busy ? 0 : timeout);
      eventfd_t count = 0;
      has_changed = (wanted.back().revents != 0 && ::eventfd_read(bell, &count) == 0) || has_changed;
    }
  }
}

LaneThreads::LaneThreads()
    : permits_(std::make_shared<std::atomic<long>>(most_lanes())), threads_(most_lane_threads()) {}

std::shared_ptr<void> LaneThreads::take_permit() const {
  std::shared_ptr<void> permit(permits_.get(), [permits = permits_](void* /*same*/) { ++*permits; });
  return --*permits_ >= 0 ? permit : nullptr;
}

LaneThread& LaneThreads::least_busy() noexcept {
  return *std::ranges::min_element(threads_, {}, [](LaneThread& thread) { return thread.load(); });
}

}  // namespace tensorcall::transport::lanes
