// How much of a mapping is in memory. For a shared one, that is what its file has.
#pragma once

#include <sys/mman.h>

#include <cstddef>

#include "core/os/system.h"

namespace tensorcall::test {

// It asks about one byte of each page, since qemu-user answers in the pages of its host, which may be
// smaller.
inline std::size_t resident_bytes(const std::byte* data, std::size_t size) {
  std::size_t bytes = 0;
  for (std::size_t offset = 0; offset < size; offset += core::page_size()) {
    unsigned char state = 0;
    core::check(::mincore(const_cast<std::byte*>(data) + offset, 1, &state), "cannot look at a page");
    if ((state & 1) != 0) bytes += core::page_size();
  }
  return bytes;
}

}  // namespace tensorcall::test
