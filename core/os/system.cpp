#include "core/os/system.h"

#include <cxxabi.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <system_error>

#include <fmt/core.h>

#include <tensorcall/error.h>

namespace tensorcall::core {

std::string error_text(int error) {
  const bool is_descriptor_limit = error == EMFILE || error == ETOOMANYREFS;
  return std::generic_category().message(error) + (is_descriptor_limit ? " (see ulimit -n)" : "");
}

void throw_system_error(std::string_view action, int error) {
  throw Error(fmt::format("{}: {}", action, error_text(error)));
}

std::string name_of(const std::type_info& type) {
  const std::unique_ptr<char, decltype(&std::free)> name(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), &std::free);
  return name ? name.get() : type.name();
}

std::string random_bytes(std::size_t count) {
  std::string bytes(count, '\0');
  check(::getentropy(bytes.data(), count), "cannot get random bytes");
  return bytes;
}

std::string random_hex(std::size_t bytes) {
  std::string hex;
  for (const char byte : random_bytes(bytes)) hex += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return hex;
}

void Descriptor::close() const noexcept {
  if (state_.close_on_fork) {
    close_and_forget(state_.fd);
  } else {
    ::close(state_.fd);
  }
}

Descriptor Descriptor::socket(int family, int type) {
  return Descriptor([&] { return ::socket(family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

Descriptor Descriptor::accept(const Descriptor& listener) {
  return Descriptor(
      [&] { return ::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
}

void free_pages(std::span<std::byte> pages, Backing backing) noexcept {
  ::madvise(pages.data(), pages.size(), backing == Backing::anonymous ? MADV_DONTNEED : MADV_REMOVE);
}

Mapping::~Mapping() {
  private_after_fork_.reset();
  if (data_) ::munmap(data_, size_);
}

Mapping Mapping::anonymous(std::size_t size, bool in_huge_pages) {
  const std::size_t slack = size >= kHugePage ? kHugePage : 0;
  Mapping mapping;
  mapping.size_ = round_up(size, page_size());
  void* start =
      ::mmap(nullptr, mapping.size_ + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw_system_error(fmt::format("cannot allocate {} bytes", size));
  mapping.data_ = static_cast<std::byte*>(start);
  if (slack != 0) {
    const std::size_t lead = -reinterpret_cast<std::uintptr_t>(start) % kHugePage;
    mapping.data_ += lead;
    if (lead != 0) ::munmap(start, lead);
    ::munmap(mapping.data_ + mapping.size_, slack - lead);
    // Advice only: without huge pages the memory is slower to touch, and no less correct.
    ::madvise(mapping.data_, mapping.size_, in_huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  }
  return mapping;
}

Mapping Mapping::shared(const Descriptor& file, std::size_t size) {
  Mapping mapping = always_shared(file, size);
  mapping.private_after_fork_ = std::make_unique<PrivateAfterFork>(mapping.data_, mapping.size_, file.get());
  return mapping;
}

Mapping Mapping::always_shared(const Descriptor& file, std::size_t size) {
  return adopt(::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0), size);
}

Mapping Mapping::copy_on_write(const Descriptor& file, std::size_t size, std::size_t offset) {
  return adopt(::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.get(),
                      static_cast<off_t>(offset)),
               size);
}

Mapping Mapping::spare(const Descriptor& file, std::size_t size) {
  return adopt(map_spare(file.get(), size), size);
}

bool Mapping::replace_with(Mapping& spare) const noexcept {
  if (!move_spare(spare.data_, data_, size_)) return false;
  spare.data_ = nullptr;
  return true;
}

Mapping Mapping::duplicate() const noexcept {
  void* start = ::mremap(data_, 0, size_, MREMAP_MAYMOVE);
  return start != MAP_FAILED ? adopt(start, size_) : Mapping();
}

Mapping Mapping::adopt(void* start, std::size_t size) {
  if (start == MAP_FAILED) throw_system_error(fmt::format("cannot map {} bytes of shared memory", size));
  Mapping mapping;
  mapping.data_ = static_cast<std::byte*>(start);
  mapping.size_ = round_up(size, page_size());
  return mapping;
}

}  // namespace tensorcall::core
