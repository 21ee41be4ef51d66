// For libraries that bring their own encoding: opaque bytes, and tensors beside them. Serve a function that
// takes and returns a Message, and pass one to a call like any other argument.
#pragma once

#include <utility>
#include <vector>

#include <tensorcall/convert.h>
#include <tensorcall/tensor.h>
#include <tensorcall/value.h>

namespace tensorcall {

// Encoding and decoding copy neither the tensors nor a payload of more than a few KiB.
struct Message {
  Bytes payload;
  std::vector<Tensor> tensors;
};

// Without tensors it is just its bytes, so it travels payload-only. With them it is `(bytes, [tensors])`.
template <>
struct Converter<Message> {
  static Value to_value(Message message) {
    if (message.tensors.empty()) return std::move(message.payload);
    return Value::from(std::pair(std::move(message.payload), std::move(message.tensors)));
  }
  static Message from_value(Value&& value) {
    if (value.kind() != Value::Kind::tuple) return {std::move(value).as<Bytes>(), {}};
    auto [payload, tensors] = std::move(value).as<std::pair<Bytes, std::vector<Tensor>>>();
    return {std::move(payload), std::move(tensors)};
  }
};

}  // namespace tensorcall
