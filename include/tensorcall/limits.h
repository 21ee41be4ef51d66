// What an agent accepts in one message. Each is checked before the memory it would take is allocated.
#pragma once

#include <cstdint>

namespace tensorcall {

struct Limits {
  // The size of the whole message, tensors included.
  std::uint64_t max_message_bytes = std::uint64_t{128} << 30;
  // The size without tensors and large byte strings: that of the pickle stream, or of a zip's directory.
  std::uint64_t max_metadata_bytes = std::uint64_t{256} << 20;
  // The number of distinct tensors and large byte strings.
  std::uint64_t max_tensors = std::uint64_t{1} << 20;
  // The number of values of any kind. One that is referred to twice counts twice, with all that it contains.
  std::uint64_t max_values = std::uint64_t{1} << 24;
  // How deeply containers may be nested.
  std::uint32_t max_depth = 200;
};

}  // namespace tensorcall
