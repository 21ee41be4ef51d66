// Makes this process run out of something. Limits that the superuser is held to are real ones. For the rest,
// functions here stand in front of the C library's.
#pragma once

#include <cstdint>

namespace tensorcall::test {

enum class Shortage : std::uint8_t {
  none,
  // `amount` more can be opened.
  descriptors,
  // `amount` more can start.
  threads,
  // `amount` more bytes can be mapped.
  address_space,
  // No file may be larger than `amount`.
  file_size,
  // `amount` more calls of these succeed.
  memfd_create,
  ftruncate,
  shared_mmap,
  // The kernel says that it accounts strictly, and `amount` more shared files can have their pages.
  committed_memory,
};

// Ends the one before it.
void run_short_of(Shortage shortage, std::int64_t amount = 0);

}  // namespace tensorcall::test
