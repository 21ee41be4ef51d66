// The structs of control.thrift to bytes and back, in Thrift's compact protocol. Any thread may call it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace apache::thrift {
class TBase;
}  // namespace apache::thrift

namespace tensorcall::serde {

std::string write_thrift(const apache::thrift::TBase& message);
void read_thrift(std::span<const std::byte> bytes, std::uint64_t longest_list,
                 apache::thrift::TBase& message);

template <class T>
std::string to_thrift(const T& message) {
  return write_thrift(message);
}

// Throws SerializationError. No string or list is allocated with more elements than the input has bytes.
template <class T>
T from_thrift(std::span<const std::byte> bytes, std::uint64_t longest_list = UINT64_MAX) {
  T message;
  read_thrift(bytes, longest_list, message);
  return message;
}

}  // namespace tensorcall::serde
