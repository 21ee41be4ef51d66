#include "transport/shm/shared_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

#include <tensorcall/error.h>

namespace tensorcall::transport {
namespace {

// Growing a file past this limit raises SIGXFSZ, even if the file is only memory.
bool is_within_file_limit(std::size_t size) noexcept {
  rlimit limit{};
  return ::getrlimit(RLIMIT_FSIZE, &limit) != 0 || size <= limit.rlim_cur;
}

}  // namespace

bool must_reserve_pages() noexcept {
  const core::Descriptor setting(::open("/proc/sys/vm/overcommit_memory", O_RDONLY | O_CLOEXEC));
  char mode = 0;
  return setting && ::read(setting.get(), &mode, 1) == 1 && mode == '2';
}

core::Descriptor create_shared_file(const char* label, std::size_t size, std::size_t unreserved) {
  constexpr const char* kAction = "cannot create shared memory";
  if (!is_within_file_limit(size))
    throw Error(std::string(kAction) + ": it is larger than a file may be (see ulimit -f)");
  const bool reserves = must_reserve_pages();
  core::Descriptor file(core::check(::memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING), kAction));
  core::check(::ftruncate(file.get(), static_cast<off_t>(size)), kAction);
  if (reserves)
    core::check(TEMP_FAILURE_RETRY(::fallocate(file.get(), 0, static_cast<off_t>(unreserved),
                                               static_cast<off_t>(size - unreserved))),
                kAction);
  core::check(::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), kAction);
  return file;
}

std::size_t checked_size_of(const core::Descriptor& file) {
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0)
    throw Error("the peer sent shared memory that is not sealed");
  // Seals allow holes, and one in huge pages raises SIGBUS if their pool is empty by then.
  struct statfs system {};
  if (::fstatfs(file.get(), &system) != 0 || system.f_type != TMPFS_MAGIC)
    throw Error("the peer sent shared memory that is not in ordinary pages");
  struct stat status {};
  core::check(::fstat(file.get(), &status), "cannot measure shared memory");
  return static_cast<std::size_t>(status.st_size);
}

// The write changes nothing, and cannot undo that of another thread. A hole that is punched in a file leaves
// alone the pages that were copied from it.
[[gnu::no_sanitize("thread")]] void move_out_of_file(std::span<std::byte> pages, const core::Mapping& view,
                                                     const core::Mapping& shared) noexcept {
  // This much is in both kinds of page at a time.
  constexpr std::size_t kStep = std::size_t{16} << 20;
  while (!pages.empty()) {
    const std::span step = pages.first(std::min(pages.size(), kStep));
    for (std::size_t offset = 0; offset < step.size(); offset += core::page_size())
      __atomic_fetch_add(reinterpret_cast<volatile std::uint64_t*>(&step[offset]), 0, __ATOMIC_RELAXED);
    core::free_pages({shared.data() + (step.data() - view.data()), step.size()}, core::Backing::shared_file);
    pages = pages.subspan(step.size());
  }
}

}  // namespace tensorcall::transport
