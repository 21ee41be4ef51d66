// How a message's values are written. The mode never changes what arrives.
#pragma once

#include <cstdint>
#include <string_view>

namespace tensorcall {

// The numbers are those of the wire format.
enum class Mode : std::uint8_t {
  // No value, or one byte string: those bytes and no container.
  payload_only = 0,
  // One flat list or string-keyed map of CPU tensors: an archive that torch.load opens.
  tensor_zip = 1,
  // Anything: a pickle stream, with tensor bytes out of band.
  pickle = 2,
};

constexpr std::string_view to_string(Mode mode) noexcept {
  return mode == Mode::payload_only ? "payload_only" : mode == Mode::tensor_zip ? "tensor_zip" : "pickle";
}

}  // namespace tensorcall
