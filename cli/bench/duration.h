// Short times as people write them.
#pragma once

#include <string_view>

#include "cli/bench/sampler.h"

namespace tensorcall::cli {

// Reads "50us", "0.2 ms" or "1s", up to 10 s. Throws std::invalid_argument, with a message for the user.
bench::Seconds parse_duration(std::string_view text);

}  // namespace tensorcall::cli
