#include "tests/resources/shortage.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <fstream>
#include <optional>
#include <string_view>
#include <system_error>
#include <utility>

#define NEXT(function) reinterpret_cast<decltype(&(function))>(::dlsym(RTLD_NEXT, #function))

namespace tensorcall::test {
namespace {

constinit std::atomic<Shortage> current{Shortage::none};
constinit std::atomic<std::int64_t> left{0};
// The limit to put back.
std::optional<std::pair<int, rlimit>> lowered;

bool refuses(Shortage shortage, int error) {
  if (current != shortage || left-- > 0) return false;
  errno = error;
  return true;
}

void lower(int resource, std::int64_t value) {
  rlimit limit{};
  ::getrlimit(resource, &limit);
  lowered = {resource, limit};
  limit.rlim_cur = value;
  if (::setrlimit(resource, &limit) != 0)
    throw std::system_error(errno, std::generic_category(), "setrlimit");
}

// The limit is on a descriptor's number, and there may be gaps below it.
int limit_that_leaves(std::int64_t descriptors) {
  int fd = 0;
  while (::fcntl(fd, F_GETFD) >= 0 || descriptors-- > 0) ++fd;
  return fd;
}

std::int64_t mapped_bytes() {
  std::int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * ::getpagesize();
}

// A pipe that reads as the setting does under strict accounting.
int open_strict_setting() {
  int ends[2];
  if (::pipe2(ends, O_CLOEXEC) != 0 || ::write(ends[1], "2\n", 2) != 2) return -1;
  ::close(ends[1]);
  return ends[0];
}

}  // namespace

void run_short_of(Shortage shortage, std::int64_t amount) {
  if (const auto before = std::exchange(lowered, {})) ::setrlimit(before->first, &before->second);
  left = amount;
  current = shortage;
  if (shortage == Shortage::descriptors) lower(RLIMIT_NOFILE, limit_that_leaves(amount));
  if (shortage == Shortage::address_space) lower(RLIMIT_AS, mapped_bytes() + amount);
  if (shortage == Shortage::file_size) lower(RLIMIT_FSIZE, amount);
}

}  // namespace tensorcall::test

using namespace tensorcall::test;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

[[gnu::visibility("default")]] int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                                                  void* (*start)(void*), void* argument) noexcept {
  return refuses(Shortage::threads, EAGAIN) ? EAGAIN
                                            : NEXT(pthread_create)(thread, attributes, start, argument);
}

[[gnu::visibility("default")]] int memfd_create(const char* name, unsigned flags) noexcept {
  return refuses(Shortage::memfd_create, ENOMEM) ? -1 : NEXT(memfd_create)(name, flags);
}

[[gnu::visibility("default")]] int ftruncate(int fd, off_t size) noexcept {
  return refuses(Shortage::ftruncate, ENOSPC) ? -1 : NEXT(ftruncate)(fd, size);
}

[[gnu::visibility("default")]] int fallocate(int fd, int mode, off_t offset, off_t size) {
  return refuses(Shortage::committed_memory, ENOSPC) ? -1 : NEXT(fallocate)(fd, mode, offset, size);
}

[[gnu::visibility("default")]] void* mmap(void* address, size_t size, int protection, int flags, int fd,
                                          off_t offset) noexcept {
  if ((flags & MAP_SHARED) != 0 && refuses(Shortage::shared_mmap, ENOMEM)) return MAP_FAILED;
  return NEXT(mmap)(address, size, protection, flags, fd, offset);
}

[[gnu::visibility("default")]] int open(const char* path, int flags, ...) {
  if (current == Shortage::committed_memory && std::string_view(path) == "/proc/sys/vm/overcommit_memory")
    return open_strict_setting();
  std::va_list rest;
  va_start(rest, flags);
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return NEXT(open)(path, flags, mode);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
