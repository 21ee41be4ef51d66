#include "transport/shm/shared_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <tensorcall/error.h>

namespace tensorcall::transport {

core::Descriptor create_shared_file(const char* label, std::size_t size) {
  constexpr const char* kAction = "cannot create shared memory";
  core::Descriptor file(core::check(::memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING), kAction));
  core::check(::ftruncate(file.get(), static_cast<off_t>(size)), kAction);
  core::check(::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), kAction);
  return file;
}

core::Mapping map_shared_file(const core::Descriptor& file) {
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0)
    throw Error("the peer sent shared memory that is not sealed");
  // Seals allow holes, and one in huge pages raises SIGBUS if their pool is empty by then.
  struct statfs system {};
  if (::fstatfs(file.get(), &system) != 0 || system.f_type != TMPFS_MAGIC)
    throw Error("the peer sent shared memory that is not in ordinary pages");
  struct stat status {};
  core::check(::fstat(file.get(), &status), "cannot measure shared memory");
  return core::Mapping::shared(file, static_cast<std::size_t>(status.st_size));
}

}  // namespace tensorcall::transport
