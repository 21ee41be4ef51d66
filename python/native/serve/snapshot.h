// Keeps a result that takes Python code to convert, such as a dataclass, as it was when its handler returned.
// The interpreter may change threads while that code runs, so this goes first, and keeps the GIL. It copies
// the dense tensors that the message is certain to hold, and watches all the others.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include <tensorcall/value.h>

#include "python/native/gil.h"
#include "python/native/serve/write_watch.h"
#include "rpc/link/link.h"

namespace tensorcall::python {

class Snapshot {
 public:
  Snapshot() = default;
  // For a reply on that link. `is_shared` says whether other threads can reach `root` itself.
  Snapshot(rpc::Link& link, nb::handle root, bool is_shared);

  bool is_empty() const noexcept { return found_.empty(); }
  // The copy of an object as it was, or nothing if it has none.
  std::optional<Value> of(nb::handle object);
  // The same for any other tensor that the message holds. Python code may have made it on the same memory.
  std::optional<Value> of(const Value& tensor);
  // Throws SerializationError if a tensor has been written to, unless the message has its copy or nothing of
  // it.
  void require_unwritten() const;

 private:
  class Search;

  // An address and a size.
  using Place = std::pair<const std::byte*, std::size_t>;
  struct Copy {
    Buffer memory;
    // The stream that must copy it, unless that is the current one.
    std::optional<void*> stream;
    bool is_sent = false;
  };
  struct Found {
    nb::object object;
    // Nothing shows a write to a CuPy array, so each of those has a copy.
    std::optional<WriteWatch> watch;
    // None unless it has a copy. It keeps the memory, so that no other tensor can take its address.
    Value original;
    // Null unless it is a plain tensor that an object's own `__getstate__` or the like may leave out.
    const void* doubtful_at = nullptr;
  };

  static Place place_of(const Value& tensor) noexcept;

  void take_copies(rpc::Link& link, std::optional<void*> stream);

  std::map<Place, Copy> copies_;
  std::unordered_map<PyObject*, Found> found_;
  // The first elements of the tensors that the result had, and of those that the message has.
  std::unordered_set<const void*> known_, sent_;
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
