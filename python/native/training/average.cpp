#include <tensorcall/training/average.h>

#include "python/native/errors.h"
#include "python/native/training/bindings.h"

namespace tensorcall::python {
namespace {

using training::Average;

void add_model(Average& average, nb::handle parts, double weight) {
  const training::TensorDict model = to_tensor_dict(parts);
  const Unlocked unlocked;
  average.add(model, weight);
}

nb::object averaged(const Average& average) {
  training::TensorDict result;
  interruptibly([&] { result = average.result(); });
  return to_python(std::move(result), {});
}

}  // namespace

void bind_average(nb::module_& module) {
  nb::class_<Average>(module, "Average")
      .def("__init__", [](Average* place,
                          int integers) { new (place) Average(static_cast<training::Integers>(integers)); })
      .def("add", &add_model)
      .def("result", &averaged);
}

}  // namespace tensorcall::python
