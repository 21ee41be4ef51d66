// The few Python classes and functions that pickles of plain data name. Nothing else is ever looked up or
// run.
#pragma once

#include <span>
#include <string_view>

#include <tensorcall/value.h>

#include "serde/pickle/stack.h"

namespace tensorcall::serde {

// Returns no symbol for any other name.
Symbol find_builtin(std::string_view module, std::string_view name) noexcept;

// Throws SerializationError unless the arguments are of the form that Python's pickler writes.
Value call_builtin(Symbol function, std::span<Slot> arguments);

}  // namespace tensorcall::serde
