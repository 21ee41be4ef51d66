#include "core/os/fork.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <vector>

#include <tensorcall/error.h>

#include "core/os/system.h"

namespace tensorcall {

constinit std::atomic<std::uint32_t> detail::fork_depth{0};

void detail::throw_forked() {
  throw UsageError(
      "an agent cannot be used in a forked child, such as a DataLoader worker: it belongs to the process "
      "that created it. Make the call in the parent and pass the result on, or create a new agent in the "
      "child");
}

namespace core {

struct PrivateAfterFork::Entry {
  void* mapping = nullptr;
  // A private mapping of the same file. It is never touched here, so it costs only addresses.
  void* spare = nullptr;
  std::size_t size = 0;
  // Cleared without the lock, but before either is unmapped. The kernel lets no unmapping overlap a fork, so
  // a child that finds this set has both.
  std::atomic<bool> live{false};
};

namespace {

// Odd while a fork is under way.
constinit std::atomic<std::uint64_t> fork_phase{0};

struct Registry {
  // Held across each fork.
  std::mutex mutex;
  std::vector<int> descriptors;
  std::deque<PrivateAfterFork::Entry> mappings;
  std::vector<const ForkHook*> hooks;
};

// Never destroyed: agents' threads may still run while the process exits.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

void before_fork() {
  registry().mutex.lock();
  ++fork_phase;
  for (const ForkHook* hook : registry().hooks) hook->before();
}

void after_fork() {
  for (const ForkHook* hook : registry().hooks) {
    if (hook->after) hook->after();
  }
  ++fork_phase;
  registry().mutex.unlock();
}

// Closing, unlike shutdown() or EPOLL_CTL_DEL, does nothing to the parent's use of a socket.
void after_fork_in_child() {
  detail::fork_depth.fetch_add(1, std::memory_order_relaxed);
  for (const int fd : registry().descriptors) ::close(fd);
  registry().descriptors.clear();
  for (auto& [mapping, spare, size, live] : registry().mappings) {
    if (live.exchange(false)) move_spare(spare, mapping, size);
  }
  registry().hooks.clear();
  after_fork();
}

// At load, because a child could inherit a first use that another thread had left half done.
[[gnu::constructor]] void register_handlers() {
  ::pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

}  // namespace

ForkWatch::ForkWatch() noexcept : phase_(fork_phase) {}

bool ForkWatch::saw_fork() const noexcept { return phase_ % 2 != 0 || phase_ != fork_phase; }

int open_close_on_fork(const std::function<int()>& open) {
  const std::lock_guard lock(registry().mutex);
  std::vector<int>& descriptors = registry().descriptors;
  // Grown first, so that nothing can fail once the descriptor exists.
  descriptors.push_back(-1);
  const int fd = descriptors.back() = open();
  if (fd < 0) descriptors.pop_back();
  return fd;
}

void close_and_forget(int fd) noexcept {
  const std::lock_guard lock(registry().mutex);
  std::erase(registry().descriptors, fd);
  ::close(fd);
}

ForkHook::ForkHook(std::function<void()> before, std::function<void()> after)
    : before(std::move(before)), after(std::move(after)) {
  const std::lock_guard lock(registry().mutex);
  registry().hooks.push_back(this);
}

ForkHook::~ForkHook() {
  const std::lock_guard lock(registry().mutex);
  std::erase(registry().hooks, this);
}

void* map_spare(int file, std::size_t size) noexcept {
  return ::mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE, file, 0);
}

bool move_spare(void* spare, void* mapping, std::size_t size) noexcept {
  return ::mprotect(spare, size, PROT_READ | PROT_WRITE) == 0 &&
         ::mremap(spare, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, mapping) != MAP_FAILED;
}

PrivateAfterFork::PrivateAfterFork(void* mapping, std::size_t size, int file) {
  const std::lock_guard lock(registry().mutex);
  std::deque<Entry>& entries = registry().mappings;
  const auto unused =
      std::find_if(entries.begin(), entries.end(), [](const Entry& each) { return !each.live; });
  entry_ = unused != entries.end() ? &*unused : &entries.emplace_back();
  entry_->spare = map_spare(file, size);
  if (entry_->spare == MAP_FAILED) throw_system_error("cannot map shared memory");
  entry_->mapping = mapping;
  entry_->size = size;
  entry_->live = true;
}

PrivateAfterFork::~PrivateAfterFork() {
  if (lineage_.forked()) return;
  void* const spare = entry_->spare;
  const std::size_t size = entry_->size;
  entry_->live = false;
  ::munmap(spare, size);
}

}  // namespace core
}  // namespace tensorcall
