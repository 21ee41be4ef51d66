#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <tensorcall/training/model_sync.h>

#include "python/native/agent.h"
#include "python/native/convert/numpy.h"
#include "python/native/convert/torch.h"
#include "python/native/errors.h"
#include "python/native/options.h"
#include "python/native/training/bindings.h"

namespace tensorcall::python {
namespace {

using namespace nb::literals;
using training::PullOptions;
using training::TensorDict;
using Extents = std::vector<std::int64_t>;

struct Sync {
  training::ModelSync model;
  const Agent& agent;
};

// Dropping it ends a lease, which enters the core.
struct BucketSource {
  BucketSource(training::Buckets own, const Agent& own_agent) : buckets(std::move(own)), agent(own_agent) {}
  BucketSource(const BucketSource&) = delete;
  BucketSource& operator=(const BucketSource&) = delete;
  ~BucketSource() {
    const Unlocked unlocked;
    buckets.reset();
  }

  std::optional<training::Buckets> buckets;
  const Agent& agent;
};

// The object's own memory, if that holds its elements as they are. `description` is for a device's tensor.
std::optional<Tensor> tensor_in_place(nb::handle object, nb::handle description) {
  if (description) {
    const auto address = nb::cast<std::uintptr_t>(description[1]);
    return Tensor::view(Device::cuda(nb::cast<int>(description[0])), std::bit_cast<const void*>(address),
                        dtype_named(nb::cast<std::string>(description[2])), nb::cast<Extents>(description[3]),
                        nb::cast<Extents>(description[4]));
  }
  const Torch* const torch = Torch::if_imported();
  std::optional<Value> value;
  try {
    value = torch != nullptr && torch->is_tensor(object) ? torch->read_in_place(object) : read_array(object);
  } catch (const std::exception&) {
    // The package finds out what it is.
  }
  return value ? std::optional(std::move(*value).as<Tensor>()) : std::nullopt;
}

// Nothing unless all of its tensors can be had in place.
std::optional<TensorDict> model_in_place(nb::handle named, nb::handle metadata, const nb::dict& slices,
                                         const nb::dict& descriptions) {
  TensorDict model{{}, to_value(metadata, Use::encode)};
  model.tensors.reserve(nb::len(named));
  for (const nb::handle entry : named) {
    const nb::handle object = PyTuple_GetItem(entry.ptr(), 1);
    const nb::handle description =
        descriptions.empty() ? nullptr
                             : PyDict_GetItem(descriptions.ptr(), nb::int_(model.tensors.size()).ptr());
    std::optional<Tensor> tensor = tensor_in_place(object, description);
    if (!tensor) return std::nullopt;
    if (!tensor->device().is_cpu() && !model.accelerator) model.accelerator = accelerator_for(named);
    model.tensors.emplace_back(to_name(PyTuple_GetItem(entry.ptr(), 0), "a tensor's name"),
                               std::move(*tensor));
  }
  for (const auto [name, slice] : slices)
    model.slices[std::string(to_name(name, "a tensor's name"))] = {nb::cast<Extents>(slice[0]),
                                                                   nb::cast<Extents>(slice[1])};
  return model;
}

void make_sync(Sync* place, const Agent& agent, nb::handle given_name, std::vector<int> servers,
               bool compress, int lossy, double top_k, int integers) {
  const std::string name(to_name(given_name, "the model's name"));
  const training::SyncOptions options{.compress = compress,
                                      .lossy = static_cast<training::Lossy>(lossy),
                                      .top_k = top_k,
                                      .integers = static_cast<training::Integers>(integers),
                                      .servers = std::move(servers)};
  const Unlocked unlocked;
  new (place) Sync{{agent.in_cpp(), name, options}, agent};
}

// The user's code that makes the buckets sees Ctrl-C itself.
std::uint64_t publish_buckets(Sync& sync, nb::handle buckets, std::uint64_t number) {
  const Unlocked unlocked;
  const auto next = [&]() -> std::optional<TensorDict> {
    const nb::object bucket = nb::steal(PyIter_Next(buckets.ptr()));
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
    return bucket ? std::optional(nb::cast<const TensorDict&>(bucket)) : std::nullopt;
  };
  return sync.model.publish_buckets([&, with_gil = WithGil()] { return with_gil(next); }, number);
}

std::uint64_t begin_live(Sync& sync, const TensorDict& model, std::uint64_t number, bool keep,
                         nb::object is_unchanged) {
  const auto ask = [with_gil = WithGil(), held = std::make_shared<const Held>(std::move(is_unchanged))] {
    return with_gil([&] { return nb::cast<bool>(held->get()()); });
  };
  const Unlocked unlocked;
  return sync.model.begin_live(model, {number, keep, ask});
}

nb::tuple collect(Sync& sync, const std::vector<int>& ranks, std::optional<double> seconds, int minimum) {
  const Duration timeout = to_duration(seconds);
  training::RoundResult result;
  interruptibly([&] { result = sync.model.collect(ranks, timeout, minimum); });
  return nb::make_tuple(to_python(std::move(result.model), sync.agent.receiver()), result.updates,
                        result.weight, result.missing);
}

template <class Work>
std::invoke_result_t<Work> waiting_for(Work work) {
  std::optional<std::invoke_result_t<Work>> result;
  interruptibly([&] { result.emplace(work()); });
  return std::move(*result);
}

nb::tuple pull_model(Sync& sync, const PullOptions& options) {
  training::Version version = waiting_for([&] { return sync.model.pull(options.after, options.timeout); });
  return nb::make_tuple(version.number, to_python(std::move(version.model), sync.agent.receiver()));
}

bool push_model(Sync& sync, std::uint64_t number, nb::handle parts, double weight) {
  const training::Version trained{number, to_tensor_dict(parts)};
  return waiting_for([&] { return sync.model.push(trained, weight); });
}

// `choose` is None, or returns an offset and a shape, or None.
BucketSource* pull_buckets(Sync& sync, const PullOptions& options, bool keep, nb::handle choose) {
  const auto ask = [&, with_gil = WithGil()](const std::string& name, const Shape& shape) {
    const auto region = with_gil([&] {
      return nb::cast<std::optional<std::pair<Extents, Extents>>>(
          choose(to_message(name), Extents(shape.begin(), shape.end())));
    });
    return region ? std::optional(training::Region{region->first, region->second}) : std::nullopt;
  };
  const training::ChooseRegion chosen = choose.is_none() ? training::ChooseRegion() : ask;
  return new BucketSource(waiting_for([&] { return sync.model.pull_buckets(options, keep, chosen); }),
                          sync.agent);
}

nb::object next_bucket(BucketSource& source) {
  std::optional<TensorDict> bucket = waiting_for([&] { return source.buckets->next(); });
  return bucket ? to_python(std::move(*bucket), source.agent.receiver()) : nb::none();
}

}  // namespace

void bind_model_sync(nb::module_& module) {
  bind_runs(module);
  nb::class_<TensorDict>(module, "Weights")
      .def_static("in_place", &model_in_place, "named"_a, "metadata"_a.none(), "slices"_a, "descriptions"_a)
      .def("has_overlaps", &detail::has_overlaps);
  nb::class_<PullOptions>(module, "PullOptions")
      .def(
          "__init__",
          [](PullOptions* place, std::uint64_t after, std::optional<double> seconds, bool strict) {
            new (place)
                PullOptions{after, seconds ? std::optional(to_duration(seconds)) : std::nullopt, strict};
          },
          "after"_a, "seconds"_a.none(), "strict"_a);
  nb::class_<training::Prefetched>(module, "Prefetched")
      .def_prop_ro("number", &training::Prefetched::number)
      .def_prop_ro("bytes", &training::Prefetched::bytes);
  nb::class_<BucketSource>(module, "Buckets")
      .def_prop_ro("number", [](const BucketSource& source) { return source.buckets->number(); })
      .def("is_at_end", [](const BucketSource& source) { return source.buckets->is_at_end(); })
      .def("next", &next_bucket);
  nb::class_<Sync>(module, "ModelSync")
      .def("__init__", &make_sync, nb::keep_alive<1, 2>())
      .def("publish",
           [](Sync& sync, const TensorDict& model, std::uint64_t number) {
             const Unlocked unlocked;
             return sync.model.publish(model, number);
           })
      .def("publish_buckets", &publish_buckets)
      .def("begin_live", &begin_live)
      .def("end_live",
           [](Sync& sync) {
             const Unlocked unlocked;
             sync.model.end_live();
           })
      .def("collect", &collect, "ranks"_a, "seconds"_a.none(), "minimum"_a)
      .def("pull", &pull_model)
      .def("pull_into",
           [](Sync& sync, const TensorDict& model, const PullOptions& options) {
             return waiting_for([&] { return sync.model.pull_into(model, options); });
           })
      .def("prefetch",
           [](Sync& sync, const TensorDict& model, const PullOptions& options) {
             return waiting_for([&] { return sync.model.prefetch(model, options); });
           })
      .def("apply",
           [](Sync& sync, training::Prefetched& version, const TensorDict& model) {
             training::Prefetched own = std::move(version);
             return waiting_for([&] { return sync.model.apply(std::move(own), model); });
           })
      .def("pull_buckets", &pull_buckets, "options"_a, "keep"_a, "choose"_a.none(),
           nb::rv_policy::take_ownership, nb::keep_alive<0, 1>())
      .def("seed_from_devices",
           [](Sync& sync, bool is_allowed) {
             const Unlocked unlocked;
             sync.model.seed_from_devices(is_allowed);
           })
      .def("push", &push_model)
      .def("is_torn", [](const Sync& sync) { return sync.model.is_torn(); })
      .def("has_missed_a_round", [](const Sync& sync) { return sync.model.has_missed_a_round(); });
}

}  // namespace tensorcall::python
