// What reading and writing a file have in common.
#pragma once

#include <sys/stat.h>

#include <cerrno>
#include <system_error>

#include "core/os/interruption.h"
#include "serde/bytes/byte_io.h"

namespace tensorcall::serde::file {

// Small enough to stay in the cache between the system call and the checksum.
inline constexpr std::size_t kChunk = std::size_t{256} << 10;

[[noreturn]] inline void fail(int error) { throw std::system_error(error, std::generic_category()); }

inline void check_interruption() {
  if (core::Interruption::requested()) fail(EINTR);
}

// Makes a system call, again if a signal that asks for nothing cuts it short, and returns its result.
template <class Call>
auto checked(Call call) {
  for (;;) {
    check_interruption();
    if (const auto result = call(); result >= 0) return result;
    if (errno != EINTR) fail(errno);
  }
}

inline void require_regular(const struct stat& status) {
  if (S_ISDIR(status.st_mode)) fail(EISDIR);
  if (!S_ISREG(status.st_mode)) refuse("it is a pipe, a socket or a device, and only a regular file will do");
}

}  // namespace tensorcall::serde::file
