#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <tensorcall/training/model_sync.h>

#include "python/native/agent.h"
#include "python/native/errors.h"
#include "python/native/options.h"
#include "python/native/training/bindings.h"

namespace tensorcall::python {
namespace {

using namespace nb::literals;
using training::Average;
using training::Integers;

struct Sync {
  training::ModelSync model;
  const Agent& agent;
};

void make_sync(Sync* place, const Agent& agent, nb::handle given_name, int server, bool compress, int lossy,
               double top_k, int integers) {
  const std::string name(to_name(given_name, "the model's name"));
  const training::SyncOptions options{server, compress, static_cast<training::Lossy>(lossy), top_k,
                                      static_cast<Integers>(integers)};
  const Unlocked unlocked;
  new (place) Sync{{agent.in_cpp(), name, options}, agent};
}

std::uint64_t publish(Sync& sync, nb::handle parts) {
  const training::TensorDict model = to_tensor_dict(parts);
  const Unlocked unlocked;
  return sync.model.publish(model);
}

nb::tuple collect(Sync& sync, const std::vector<int>& ranks, std::optional<double> seconds, int minimum) {
  const Duration timeout = to_duration(seconds);
  training::RoundResult result;
  interruptibly([&] { result = sync.model.collect(ranks, timeout, minimum); });
  return nb::make_tuple(to_python(std::move(result.model), sync.agent.receiver()), result.updates,
                        result.weight, result.missing);
}

nb::tuple pull_model(Sync& sync, std::uint64_t after) {
  training::Version version;
  interruptibly([&] { version = sync.model.pull(after); });
  return nb::make_tuple(version.number, to_python(std::move(version.model), sync.agent.receiver()),
                        sync.model.has_missed_a_round());
}

bool push_model(Sync& sync, std::uint64_t number, nb::handle parts, double weight) {
  const training::Version trained{number, to_tensor_dict(parts)};
  bool accepted = false;
  interruptibly([&] { accepted = sync.model.push(trained, weight); });
  return accepted;
}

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

void bind_federated(nb::module_& module) {
  nb::class_<Sync>(module, "ModelSync")
      .def("__init__", &make_sync, nb::keep_alive<1, 2>())
      .def("publish", &publish)
      .def("collect", &collect, "ranks"_a, "seconds"_a.none(), "minimum"_a)
      .def("pull", &pull_model)
      .def("push", &push_model);
  nb::class_<Average>(module, "Average")
      .def("__init__",
           [](Average* place, int integers) { new (place) Average(static_cast<Integers>(integers)); })
      .def("add", &add_model)
      .def("result", &averaged);
}

}  // namespace tensorcall::python
