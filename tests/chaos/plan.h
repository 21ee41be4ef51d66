// What one call is to be like.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "tests/chaos/parcel.h"

namespace chaos {

enum class Style { blocking, async, cancelled, one_way, nested };

struct Plan {
  // A mix of all that follows.
  static Plan draw(std::mt19937_64& random, Style style, const std::vector<std::string>& peers);

  std::string peer;
  // As Workload serves them.
  std::string function = "echo";
  Style style = Style::blocking;
  tc::Mode mode = tc::Mode::pickle;
  Label label;
  tc::Duration timeout{};
  // Without `idempotent`.
  bool is_retried = false;
  tc::Duration cancel_after{};
  // To show that a wrong byte is noticed.
  bool is_garbled = false;
};

}  // namespace chaos
