#include "agents/rendezvous/file_store.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fmt/core.h>

#include <tensorcall/error.h>

#include "agents/config/validate_options.h"
#include "core/os/system.h"

namespace tensorcall::agents {
namespace {

namespace fs = std::filesystem;

// The file is three lines: this, the key and the value.
constexpr std::string_view kHeading = "tensorcall rendezvous\n";
constexpr std::size_t kMostFileBytes = 64 << 10;

// Empty if there is no file yet, or just the empty one that mktemp leaves.
std::string read_record(const fs::path& path) {
  // Opening the directory also makes an NFS client look again, instead of trusting its cache of names.
  const core::Descriptor directory(
      core::check(::open(path.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC),
                  "cannot open its directory, which must exist on every machine"));
  struct stat status {};
  if (::lstat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
    throw Error("it is not a regular file. Choose another path");
  }
  std::string text(kMostFileBytes, '\0');
  const core::Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  const ssize_t size = file ? ::read(file.get(), text.data(), text.size()) : -1;
  // On NFS, a file that another machine has just replaced is stale.
  if (size < 0 && (errno == ENOENT || errno == ESTALE)) return {};
  text.resize(static_cast<std::size_t>(core::check(size, "cannot read it")));
  if (!text.empty() && !text.starts_with(kHeading)) {
    throw Error("it holds something else, which is left as it is. Choose another path");
  }
  return text;
}

void replace(const fs::path& path, const std::string& text) {
  const fs::path draft = path.parent_path() / (".tensorcall-" + core::random_hex(8));
  const core::Descriptor file(core::check(
      ::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644), "cannot write to its directory"));
  if (::write(file.get(), text.data(), text.size()) == std::ssize(text) && ::fsync(file.get()) == 0 &&
      ::rename(draft.c_str(), path.c_str()) == 0) {
    return;
  }
  const int error = errno;
  ::unlink(draft.c_str());
  core::throw_system_error("cannot write it", error);
}

// Renaming onto a symbolic link would replace the link.
fs::path target_of(const fs::path& path) { return fs::weakly_canonical(fs::absolute(path)); }

[[noreturn]] void fail(const fs::path& path, const std::exception& error) {
  throw JoinError(fmt::format("cannot use {} as the rendezvous_file (TENSORCALL_RENDEZVOUS_FILE): {}",
                              path.string(), error.what()));
}

}  // namespace

void FileStore::set(const std::string& key, const std::string& value) try {
  const fs::path target = target_of(path_);
  read_record(target);  // It throws unless the file is ours to replace.
  replace(target, fmt::format("{}{}\n{}\n", kHeading, key, value));
} catch (const std::exception& error) {
  fail(path_, error);
}

std::optional<std::string> FileStore::get(const std::string& key) try {
  const std::string text = read_record(target_of(path_));
  const std::string start = fmt::format("{}{}\n", kHeading, key);
  if (!text.starts_with(start)) return std::nullopt;
  return std::string(trimmed(std::string_view(text).substr(start.size())));
} catch (const std::exception& error) {
  fail(path_, error);
}

}  // namespace tensorcall::agents
