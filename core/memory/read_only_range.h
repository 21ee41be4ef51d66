// Explains a write to memory that a peer has shared, which would otherwise be a bare SIGSEGV. The first range
// installs a handler for that signal, which passes every fault on to the handler that it found. Thread-safe.
#pragma once

#include <cstddef>
#include <span>

namespace tensorcall::core {

class ReadOnlyRange {
 public:
  // Takes away the right to write to those pages. Throws Error.
  explicit ReadOnlyRange(std::span<std::byte> pages);
  ReadOnlyRange(const ReadOnlyRange&) = delete;
  ReadOnlyRange& operator=(const ReadOnlyRange&) = delete;
  ~ReadOnlyRange();

  struct Slot;

 private:
  Slot& slot_;
};

}  // namespace tensorcall::core
