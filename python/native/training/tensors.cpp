#include <fmt/core.h>

#include <tensorcall/convert.h>

#include "python/native/errors.h"
#include "python/native/training/bindings.h"

namespace tensorcall::python {

Tensor to_tensor(nb::handle object, std::string_view what) {
  Value value = to_value(object, Use::encode);
  if (value.kind() != Value::Kind::tensor)
    throw UsageError(fmt::format("{} is not a dense tensor of numbers", what));
  return std::move(value).as<Tensor>();
}

training::TensorDict to_tensor_dict(nb::handle parts) {
  training::TensorDict dict{{}, to_value(nb::object(parts[1]), Use::encode)};
  for (const nb::handle entry : nb::object(parts[0])) {
    std::string name = from_message(nb::object(entry[0]));
    Tensor tensor = to_tensor(nb::object(entry[1]), name.empty() ? "an item" : name);
    dict.tensors.emplace_back(std::move(name), std::move(tensor));
  }
  return dict;
}

nb::object to_python(training::TensorDict dict, Receiver receiver) {
  const Value* kind = dict.metadata.kind() == Value::Kind::dict ? dict.metadata.find("kind") : nullptr;
  if (receiver.kind == 0 && kind != nullptr)
    receiver.kind = *kind == "torch" ? detail::kTorch : detail::kNumpy;
  return to_python(Value::tuple({Value::from(std::move(dict.tensors)), std::move(dict.metadata)}), receiver);
}

}  // namespace tensorcall::python
