// One object in memory that several processes map. It starts as zeros.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <string>

#include <fmt/core.h>

#include "cli/run/system.h"

namespace tensorcall::bench {

template <class T>
class Shared {
 public:
  // Makes one, or opens the one that has this `path`.
  explicit Shared(const std::string& path = {})
      : file_(cli::check(path.empty() ? ::memfd_create("bench", MFD_CLOEXEC) : ::open(path.c_str(), O_RDWR),
                         "shared memory")) {
    cli::check(::ftruncate(file_.get(), sizeof(T)), "ftruncate");
    memory_ = ::mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
    if (memory_ == MAP_FAILED) cli::check(-1, "mmap");
  }
  Shared(const Shared&) = delete;
  Shared& operator=(const Shared&) = delete;
  ~Shared() { ::munmap(memory_, sizeof(T)); }

  std::string path() const { return fmt::format("/proc/{}/fd/{}", ::getpid(), file_.get()); }
  T* operator->() const { return static_cast<T*>(memory_); }
  T& operator*() const { return *static_cast<T*>(memory_); }

 private:
  cli::Descriptor file_;
  void* memory_ = nullptr;
};

}  // namespace tensorcall::bench
