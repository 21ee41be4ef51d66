#include "ledger.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>

#include "machine.h"

namespace stand_in {
namespace {

// Each GPU has a part of the file, so large that ranges at random places do not meet.
constexpr std::int64_t kPart = std::int64_t{1} << 53;
constexpr std::int64_t kMachines = 509;
constexpr std::int64_t kPrivate = -1;

std::int64_t part_of(int gpu) {
  return (static_cast<std::int64_t>(machine().id % kMachines) * kGpus + gpu) * kPart;
}

std::int64_t new_position(int gpu) {
  return part_of(gpu) + static_cast<std::int64_t>(random_below(kPart / 2));
}

int open_ledger() {
  const char* path = std::getenv("STAND_IN_CUDA_LEDGER");
  const int file = path ? ::open(path, O_RDWR | O_CLOEXEC) : -1;
  return file >= 0 ? file : ::memfd_create("stand-in-ledger", MFD_CLOEXEC);
}

struct Ledger {
  struct Range {
    std::int64_t position;
    std::int64_t size = 0;
  };

  const int file = open_ledger();
  // What cannot be shared is one range, since counting takes time quadratic in the number of locks.
  std::array<Range, kGpus> unshared{{{new_position(0)}, {new_position(1)}}};
  std::map<std::int64_t, std::weak_ptr<Charge>> shared;

  void set(short type, std::int64_t start, std::int64_t size) const {
    struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = size};
    insist(::fcntl(file, F_SETLK, &range) == 0, "the ledger must be a file that can be locked");
  }

  std::int64_t locked_between(std::int64_t start, std::int64_t end) const {
    if (start >= end) return 0;
    struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = start, .l_len = end - start};
    // Unlike F_GETLK, this sees the process's own locks too.
    insist(::fcntl(file, F_OFD_GETLK, &range) == 0, "the ledger must be a file that can be locked");
    if (range.l_type == F_UNLCK) return 0;
    const std::int64_t from = std::max(start, range.l_start);
    const std::int64_t to = std::min(end, range.l_start + range.l_len);
    return locked_between(start, from) + (to - from) + locked_between(to, end);
  }
};

}  // namespace

std::size_t free_memory(int gpu) {
  const std::size_t used = immortal<Ledger>().locked_between(part_of(gpu), part_of(gpu) + kPart);
  return machine().memory - std::min(used, machine().memory);
}

std::shared_ptr<Charge> Charge::make(int gpu, std::size_t size, bool shareable) {
  require(size <= free_memory(gpu), CUDA_ERROR_OUT_OF_MEMORY);
  return shareable ? join(gpu, size, new_position(gpu)) : std::make_shared<Charge>(gpu, size, kPrivate);
}

std::shared_ptr<Charge> Charge::join(int gpu, std::size_t size, std::int64_t position) {
  auto& known = immortal<Ledger>().shared[position];
  auto charge = known.lock();
  if (!charge) known = charge = std::make_shared<Charge>(gpu, size, position);
  return charge;
}

Charge::Charge(int gpu, std::size_t size, std::int64_t position) : gpu(gpu), size(size), position(position) {
  auto& ledger = immortal<Ledger>();
  const auto length = static_cast<std::int64_t>(size);
  if (position == kPrivate) {
    auto& range = ledger.unshared[gpu];
    range.size += length;
    ledger.set(F_RDLCK, range.position, range.size);
  } else {
    ledger.set(F_RDLCK, position, length);
  }
}

Charge::~Charge() {
  auto& ledger = immortal<Ledger>();
  const auto length = static_cast<std::int64_t>(size);
  if (position == kPrivate) {
    auto& range = ledger.unshared[gpu];
    range.size -= length;
    ledger.set(F_UNLCK, range.position + range.size, length);
  } else {
    ledger.set(F_UNLCK, position, length);
    ledger.shared.erase(position);
  }
}

}  // namespace stand_in
