#include "serde/file/atomic_output.h"

#include <fcntl.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cstdio>
#include <limits>
#include <tuple>

#include "serde/file/system.h"

namespace tensorcall::serde::file {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kWriteBackEvery = std::uint64_t{8} << 20;

// Unlike fs::canonical, this also follows a link to a file that does not exist yet.
fs::path follow_links(const fs::path& path) {
  constexpr int kMostLinks = 40;  // as in the kernel
  if (path.empty()) fail(ENOENT);
  fs::path end = fs::absolute(path);
  for (int links = 0; fs::is_symlink(end); ++links) {
    if (links == kMostLinks) fail(ELOOP);
    end = end.parent_path() / fs::read_symlink(end);
  }
  return end;
}

fs::path temporary_beside(const fs::path& target) {
  return target.parent_path() / fmt::format(".tensorcall-{}.tmp", core::random_hex(8));
}

// The only way for a process without privileges to give a name to a file that has none.
std::string path_in_proc(const core::Descriptor& file) { return fmt::format("/proc/self/fd/{}", file.get()); }

}  // namespace

Output::Output(const fs::path& path) : target_(follow_links(path)) {
  if (struct stat status{}; ::stat(path.c_str(), &status) == 0) {
    require_regular(status);
    // A rename would go through even if the file is write-protected.
    checked([&] { return ::faccessat(AT_FDCWD, target_.c_str(), W_OK, AT_EACCESS); });
    replaced_ = status;
  }
  open_temporary(replaced_ ? 0600 : 0666);
}

// NFS and most FUSE file systems lack O_TMPFILE. Any other cause of a failure shows again in the second open.
void Output::open_temporary(mode_t mode) {
  file_ = core::Descriptor(::open(target_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode));
  if (file_ && ::access(path_in_proc(file_).c_str(), F_OK) == 0) return;
  const fs::path name = temporary_beside(target_);
  file_ = core::Descriptor(
      checked([&] { return ::open(name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode); }));
  temporary_ = name;
}

bool Output::link_as(const fs::path& name) const {
  bool is_taken = false;
  checked([&] {
    const int result =
        ::linkat(AT_FDCWD, path_in_proc(file_).c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW);
    is_taken = result != 0 && errno == EEXIST;
    return is_taken ? 0 : result;
  });
  return !is_taken;
}

// A file system that does not count its blocks reports none at all.
std::uint64_t Output::free_bytes() const {
  struct statvfs status {};
  checked([&] { return ::fstatvfs(file_.get(), &status); });
  return status.f_blocks == 0 ? std::numeric_limits<std::uint64_t>::max() : status.f_bfree * status.f_frsize;
}

Output::~Output() {
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void Output::write(std::uint64_t offset, ByteSpan bytes) {
  while (!bytes.empty()) {
    const std::size_t count = checked(
        [&] { return ::pwrite(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset)); });
    offset += count;
    bytes = bytes.subspan(count);
  }
  if (offset < started_ + kWriteBackEvery) return;
  // Advice only. It keeps the disk busy meanwhile, and so shortens the fsync, which cannot be interrupted.
  const std::uint64_t end = offset - offset % kWriteBackEvery;
  ::sync_file_range(file_.get(), static_cast<off_t>(started_), static_cast<off_t>(end - started_),
                    SYNC_FILE_RANGE_WRITE);
  started_ = end;
}

void Output::commit() {
  if (replaced_) {
    // As far as this user may, and the file system knows owners and modes at all.
    std::ignore = ::fchown(file_.get(), -1, replaced_->st_gid);
    ::fchmod(file_.get(), replaced_->st_mode & 0777);
    std::ignore = ::fchown(file_.get(), replaced_->st_uid, -1);
  }
  checked([&] { return ::fsync(file_.get()); });
  // A link cannot replace a file, so for that moment the new one needs a name of its own.
  if (temporary_.empty() && !link_as(target_)) {
    const fs::path name = temporary_beside(target_);
    if (!link_as(name)) fail(EEXIST);
    temporary_ = name;
  }
  // Some network file systems publish a file only when it is closed.
  file_ = {};
  if (!temporary_.empty()) checked([&] { return ::rename(temporary_.c_str(), target_.c_str()); });
  temporary_.clear();
  // The old file is gone, so it is too late to report a failure.
  const core::Descriptor folder(::open(target_.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder) ::fsync(folder.get());
}

}  // namespace tensorcall::serde::file
