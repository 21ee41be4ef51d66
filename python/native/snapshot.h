// Copies of the host tensors in a result that takes Python code to convert, such as a dataclass. The
// interpreter may change threads while that runs, so the copies are made first, by code that keeps the GIL.
// Needs the GIL.
#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include <tensorcall/value.h>

#include "python/native/gil.h"
#include "rpc/link.h"

namespace tensorcall::python {

class Snapshot {
 public:
  Snapshot() = default;
  // For a reply on that link. `is_shared` says whether other threads can reach `root` itself.
  Snapshot(rpc::Link& link, nb::handle root, bool is_shared);

  // The tensor on its copy, or nothing if it has none.
  std::optional<Value> of(const Value& tensor) const;

 private:
  // By the original's address and size.
  std::map<std::pair<const std::byte*, std::size_t>, Buffer> copies_;
  std::vector<Buffer> originals_;
};

// What a handler returns if it converts its result itself, as the drop-in's does.
struct Converted {
  // Null unless the object is one.
  static Converted* in(nb::handle object) noexcept {
    return object.type().is(type) ? nb::inst_ptr<Converted>(object) : nullptr;
  }

  static inline nb::handle type;

  Snapshot snapshot;
  nb::object result;
};

void bind_snapshot(nb::module_& module);

}  // namespace tensorcall::python
