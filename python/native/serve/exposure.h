// The memory in a handler's result that other threads can reach, which is copied before they get the GIL.
// It needs the GIL, and keeps it.
#pragma once

#include <cstdint>
#include <vector>

#include <tensorcall/value.h>

#include "python/native/gil.h"
#include "python/native/serve/write_watch.h"

namespace tensorcall::python {

// Copying less than this takes no longer than asking who can reach it.
inline constexpr std::size_t kWorthAsking = std::size_t{16} << 10;

class Exposure {
 public:
  // How a result refers to a tensor or an array.
  enum class Handle : std::uint8_t {
    borrowed,
    only,  // nothing else refers to that object
    one_of_several,
  };

  // Each marks the value's storage as stable if it need not be copied.
  void add_array(nb::handle array, const Value& value, Handle handle);
  void add_tensor(nb::handle tensor, const Value& value, Handle handle);
  void add_other() noexcept { is_empty_ = false; }

  bool is_empty() const noexcept { return is_empty_; }
  // Throws SerializationError if a large one has been written to since it was added.
  void require_unwritten() const;

 private:
  void expose(nb::handle object, const detail::TensorBody& body);

  std::vector<WriteWatch> watches_;
  bool is_empty_ = true;
};

}  // namespace tensorcall::python
