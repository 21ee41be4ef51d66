// Owners for what the kernel hands out, and its errors as exceptions.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <typeinfo>
#include <utility>

#include "core/os/fork.h"

namespace tensorcall::core {

// For a limit that the user can raise, it says which.
std::string error_text(int error);
inline constexpr const char* kOutOfThreads = "cannot start a thread for the agent (see ulimit -u)";

// Throws an Error that reads "<action>: <reason>".
[[noreturn]] void throw_system_error(std::string_view action, int error = errno);

// Returns a system call's result, or throws if that is negative.
template <class Result>
Result check(Result result, std::string_view action) {
  if (result < 0) throw_system_error(action);
  return result;
}

// As the source spells it.
std::string name_of(const std::type_info& type);

// Bytes from the kernel's generator, fit for secrets.
std::string random_bytes(std::size_t count);
std::string random_hex(std::size_t bytes);

// In a forked child an inherited one is empty, since its number may stand for something else by now.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) noexcept : state_{fd} {}
  Descriptor(Descriptor&& other) noexcept : state_(std::exchange(other.state_, {})) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(state_, other.state_);
    return *this;
  }
  ~Descriptor() {
    if (*this) close();
  }

  // Sockets are non-blocking, and closed on exec and on fork: one that stayed open in a child would hide this
  // process's death from its peers. On failure the result is empty, and errno is set.
  static Descriptor socket(int family, int type);
  static Descriptor accept(const Descriptor& listener);

  int get() const noexcept { return state_.lineage.forked() ? -1 : state_.fd; }
  explicit operator bool() const noexcept { return get() >= 0; }

 private:
  void close() const noexcept;

  struct State {
    int fd = -1;
    bool close_on_fork = false;
    Lineage lineage;
  };

  explicit Descriptor(const std::function<int()>& open) : state_{open_close_on_fork(open), true} {}

  State state_;
};

inline std::size_t page_size() noexcept { return static_cast<std::size_t>(::getpagesize()); }

enum class Backing : std::uint8_t { anonymous, shared_file };

// Gives whole pages back to the kernel. Their addresses stay valid. Those of a file go from every process.
void free_pages(std::span<std::byte> pages, Backing backing) noexcept;

class Mapping {
 public:
  static constexpr std::size_t kPage = 4096;
  static constexpr std::size_t kHugePage = std::size_t{2} << 20;

  Mapping() = default;
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)),
        size_(std::exchange(other.size_, 0)),
        private_after_fork_(std::move(other.private_after_fork_)) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(private_after_fork_, other.private_after_fork_);
    return *this;
  }
  ~Mapping();

  // Both are writable. A forked child's writes to either are its own.
  static Mapping anonymous(std::size_t size, bool in_huge_pages = true);
  static Mapping shared(const Descriptor& file, std::size_t size);
  // As `shared`, but a fork changes nothing about it.
  static Mapping always_shared(const Descriptor& file, std::size_t size);
  // Shows the file's changes, except on the pages that were written through it.
  static Mapping copy_on_write(const Descriptor& file, std::size_t size, std::size_t offset);
  // One of those that is set aside for `replace_with`. Until then it costs only addresses.
  static Mapping spare(const Descriptor& file, std::size_t size);

  // Moves a spare to these addresses in one step, so that no other thread's write is lost. Returns whether
  // that worked.
  bool replace_with(Mapping& spare) const noexcept;
  // The same shared pages at other addresses. Empty if that cannot be had.
  Mapping duplicate() const noexcept;

  std::byte* data() const noexcept { return data_; }
  std::size_t size() const noexcept { return size_; }

 private:
  static Mapping adopt(void* start, std::size_t size);

  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
  std::unique_ptr<PrivateAfterFork> private_after_fork_;
};

constexpr std::size_t round_up(std::size_t size, std::size_t step) noexcept {
  return (size + step - 1) / step * step;
}

}  // namespace tensorcall::core
