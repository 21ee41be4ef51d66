#include "core/system.h"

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

Descriptor::~Descriptor() {
  if (!*this) return;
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

Mapping::~Mapping() {
  private_after_fork_.reset();
  if (data_) ::munmap(data_, size_);
}

Mapping Mapping::anonymous(std::size_t size) {
  const auto page = static_cast<std::size_t>(::getpagesize());
  const std::size_t slack = size >= kHugePage ? kHugePage : 0;
  Mapping mapping;
  mapping.size_ = round_up(size, page);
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
    ::madvise(mapping.data_, mapping.size_, MADV_HUGEPAGE);
  }
  return mapping;
}

Mapping Mapping::shared(const Descriptor& file, std::size_t size) {
  Mapping mapping = anonymous(size);
  if (::mmap(mapping.data_, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(), 0) ==
      MAP_FAILED) {
    throw_system_error(fmt::format("cannot map {} bytes of shared memory", size));
  }
  mapping.private_after_fork_ = std::make_unique<PrivateAfterFork>(mapping.data_, mapping.size_, file.get());
  return mapping;
}

}  // namespace tensorcall::core
