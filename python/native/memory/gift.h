// What `give` returns: a tensor that belongs to the first message that holds it. Needs the GIL.
#pragma once

#include <tensorcall/value.h>

#include "python/native/gil.h"

namespace tensorcall::python {

class Gift {
 public:
  // Throws UsageError unless the object is a dense tensor or an array of numbers.
  explicit Gift(nb::handle object);

  // Throws SerializationError once a message has it.
  const Value& tensor() const;
  // For a message that holds `tensor()`, once all of it has been read. With `may_move`, the receiver may get
  // the memory itself, unless something else can still reach that.
  void hand_over(bool may_move);

 private:
  Value tensor_;
};

void bind_gift(nb::module_& module);

}  // namespace tensorcall::python
