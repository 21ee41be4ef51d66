#include "core/memory/read_only_range.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <string_view>
#include <tuple>

#include "core/os/system.h"

namespace tensorcall::core {

// Slots are reused and never freed, so that a signal handler can walk them.
struct ReadOnlyRange::Slot {
  // Zero while the slot is free.
  std::atomic<std::uintptr_t> begin;
  std::atomic<std::size_t> size;
  Slot* next;
};

namespace {

using Slot = ReadOnlyRange::Slot;

constexpr std::string_view kExplanation =
    "tensorcall: this process wrote to a tensor that it received by share, which is read-only. "
    "Write to a clone of that tensor, or have it sent without share.\n";

std::atomic<Slot*> slots = nullptr;
struct sigaction earlier {};

bool is_read_only(const void* address) noexcept {
  for (const Slot* slot = slots; slot != nullptr; slot = slot->next) {
    if (reinterpret_cast<std::uintptr_t>(address) - slot->begin < slot->size) return true;
  }
  return false;
}

void on_fault(int signal, siginfo_t* fault, void* context) {
  if (fault->si_code == SEGV_ACCERR && is_read_only(fault->si_addr))
    std::ignore = ::write(STDERR_FILENO, kExplanation.data(), kExplanation.size());
  if (earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN) {
    ::sigaction(signal, &earlier, nullptr);
    std::ignore = std::raise(signal);
  } else {
    (earlier.sa_flags & SA_SIGINFO) != 0 ? earlier.sa_sigaction(signal, fault, context)
                                         : earlier.sa_handler(signal);
  }
}

Slot& claim(std::span<std::byte> pages) {
  [[maybe_unused]] static const int installed = [] {
    struct sigaction action {};
    action.sa_sigaction = &on_fault;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    return ::sigaction(SIGSEGV, &action, &earlier);
  }();
  check(::mprotect(pages.data(), pages.size(), PROT_READ), "cannot protect shared memory");
  const auto begin = reinterpret_cast<std::uintptr_t>(pages.data());
  for (Slot* slot = slots; slot != nullptr; slot = slot->next) {
    if (std::uintptr_t unused = 0; slot->begin.compare_exchange_strong(unused, begin)) return *slot;
  }
  auto* slot = new Slot{begin, 0, slots};
  while (!slots.compare_exchange_weak(slot->next, slot)) {
  }
  return *slot;
}

}  // namespace

ReadOnlyRange::ReadOnlyRange(std::span<std::byte> pages) : slot_(claim(pages)) { slot_.size = pages.size(); }

ReadOnlyRange::~ReadOnlyRange() {
  slot_.size = 0;
  slot_.begin = 0;
}

}  // namespace tensorcall::core
