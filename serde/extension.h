// What a message says about references, between its preamble and its body. Every call of an actor has one, so
// it is written as it lies in memory. docs/wire-format.md describes each field.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <tensorcall/frame.h>

#include "serde/preamble.h"

namespace tensorcall::serde {

struct Extension {
  struct Reference {
    // Incarnations.
    std::uint64_t owner = 0;
    std::uint64_t creator = 0;
    std::uint64_t number = 0;
    std::int64_t owner_rank = 0;

    bool operator==(const Reference&) const = default;
  };

  // The result refers to `bytes`. Throws SerializationError.
  static Extension read(std::span<const std::byte> bytes);
  // For an encoded frame that has none.
  void add_to(Preamble& preamble, Frame& frame) const;

  bool operator==(const Extension&) const = default;

  // The body refers to them by index. If there are any, the receiver acknowledges the message.
  std::vector<Reference> references;
  // Its value is the first argument.
  std::optional<Reference> subject;
  // The call is made through an actor's handle, and so reaches only methods.
  bool is_for_method = false;
  // Unless 0, the chain of blocking calls that this one continues.
  std::uint64_t chain = 0;
  // The callee keeps the result as its value, and replies with nothing. `maker` is the function's name.
  std::optional<Reference> result;
  std::string_view maker;
};

}  // namespace tensorcall::serde
