// Owners for what the kernel hands out, and its errors as exceptions.
#pragma once

#include <cerrno>
#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

namespace tensorcall::core {

std::string error_text(int error);

// Throws an Error that reads "<action>: <reason>".
[[noreturn]] void throw_system_error(std::string_view action, int error = errno);

// Returns a system call's result, or throws if that is negative.
template <class Result>
Result check(Result result, std::string_view action) {
  if (result < 0) throw_system_error(action);
  return result;
}

// Bytes from the kernel's generator, fit for secrets.
std::string random_bytes(std::size_t count);
std::string random_hex(std::size_t bytes);

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) noexcept : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const noexcept { return fd_; }
  explicit operator bool() const noexcept { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

class Mapping {
 public:
  static constexpr std::size_t kPage = 4096;
  static constexpr std::size_t kHugePage = std::size_t{2} << 20;

  Mapping() = default;
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping();

  // Both are writable, and placed so that huge pages can back them.
  static Mapping anonymous(std::size_t size);
  static Mapping shared(const Descriptor& file, std::size_t size);

  std::byte* data() const noexcept { return data_; }
  std::size_t size() const noexcept { return size_; }

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

constexpr std::size_t round_up(std::size_t size, std::size_t step) noexcept {
  return (size + step - 1) / step * step;
}

}  // namespace tensorcall::core
