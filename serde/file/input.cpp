#include "serde/file/input.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <memory>

#include "serde/file/system.h"

namespace tensorcall::serde::file {

Buffer allocate(std::size_t size) {
  if (size < core::Mapping::kHugePage) return Buffer::allocate(size);
  const auto memory = std::make_shared<core::Mapping>(core::Mapping::anonymous(size));
  return Buffer::adopt(memory->data(), size, memory);
}

// Without O_NONBLOCK, opening a pipe would wait for a writer.
Input::Input(const std::filesystem::path& path)
    : file_(checked([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); })) {
  struct stat status {};
  checked([&] { return ::fstat(file_.get(), &status); });
  require_regular(status);
  size_ = status.st_size;
}

void Input::read(std::uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const std::size_t count = checked([&] {
      return ::pread(file_.get(), out.data(), std::min(out.size(), kChunk), static_cast<off_t>(offset));
    });
    if (count == 0) refuse("it was truncated while it was being read");
    offset += count;
    out = out.subspan(count);
  }
}

Buffer Input::read(std::uint64_t offset, std::uint64_t size) const {
  if (offset > size_ || size > size_ - offset) refuse("it is damaged: it points past its own end");
  Buffer bytes = allocate(size);
  read(offset, bytes.bytes());
  return bytes;
}

Buffer Input::map() const {
  // Without MAP_NORESERVE, the kernel refuses a file that is larger than memory.
  void* start = ::mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file_.get(), 0);
  if (start == MAP_FAILED) fail(errno);
  return Buffer::adopt(start, size_,
                       std::shared_ptr<void>(start, [size = size_](void* data) { ::munmap(data, size); }));
}

}  // namespace tensorcall::serde::file
