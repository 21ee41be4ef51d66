// Storage in a file of shared memory, which a process that is no peer can map too, such as a DataLoader's
// worker.
#pragma once

#include <cstddef>
#include <optional>

#include <tensorcall/buffer.h>

namespace tensorcall::core {

class Exportable : public detail::Storage {
 public:
  struct Place {
    // Valid as long as the storage.
    int file;
    std::size_t offset;
    // Whether that process may write to the file.
    bool is_writable;
  };

  // Null unless the buffer's storage is one.
  static Exportable* of(const Buffer& buffer) noexcept { return dynamic_cast<Exportable*>(buffer.storage()); }

  // Nothing unless the file shows what `part` does, and is open. Those bytes are then never used for another
  // tensor.
  virtual std::optional<Place> export_place(const Buffer& part) = 0;
};

}  // namespace tensorcall::core
