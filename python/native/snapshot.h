// Keeps a result that takes Python code to convert, such as a dataclass, as it was when its handler returned.
// The interpreter may change threads while that code runs, so this goes first, and keeps the GIL. It copies
// the dense host tensors that the message is certain to hold, and watches all the others.
#pragma once

#include <map>
#include <optional>
#include <unordered_set>
#include <utility>
#include <vector>

#include <tensorcall/value.h>

#include "python/native/gil.h"
#include "python/native/write_watch.h"
#include "rpc/link.h"

namespace tensorcall::python {

class Snapshot {
 public:
  Snapshot() = default;
  // For a reply on that link. `is_shared` says whether other threads can reach `root` itself.
  Snapshot(rpc::Link& link, nb::handle root, bool is_shared);

  // Says that the message holds an object, or the tensor whose first element is there.
  void note_sent(const void* address);
  // The tensor on its copy, or nothing if it has none.
  std::optional<Value> of(const Value& tensor) const;
  // Throws SerializationError if the message holds a tensor that has no copy, and has been written to.
  void require_unwritten() const;

 private:
  class Search;

  // By the original's address and size.
  std::map<std::pair<const std::byte*, std::size_t>, Buffer> copies_;
  std::vector<Buffer> originals_;
  // The message holds the first. An object's own `__getstate__` or the like may leave out any of the second.
  std::vector<WriteWatch> certain_, doubtful_;
  std::unordered_set<const void*> sent_;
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
