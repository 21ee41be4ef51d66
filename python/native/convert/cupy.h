// CuPy's arrays. What is used of CuPy here is compiled and queues no work, so it keeps the GIL, which it
// needs.
#pragma once

#include <optional>

#include <tensorcall/value.h>

#include "python/native/gil.h"

namespace tensorcall::python {

class Cupy {
 public:
  struct Array {
    Value tensor;
    // CuPy's current stream on that GPU. Only work on this one may read the tensor.
    void* stream;
  };

  // It never imports CuPy.
  Cupy();

  // Nothing unless it is an array, and of a dtype and in memory that can be sent.
  std::optional<Array> read(nb::handle object) const;

 private:
  // Both are None unless the program has imported CuPy.
  nb::object module_, array_type_;
};

}  // namespace tensorcall::python
