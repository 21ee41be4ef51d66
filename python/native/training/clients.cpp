#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <thread>

#include <tensorcall/training/clients.h>

#include "python/native/agent.h"
#include "python/native/errors.h"
#include "python/native/options.h"
#include "python/native/references.h"
#include "python/native/training/bindings.h"

namespace tensorcall::python {
namespace {

using namespace nb::literals;
using training::Clients;

// Takes a loader's exception through C++, on threads without the GIL.
struct LoaderError : std::runtime_error {
  explicit LoaderError(const nb::python_error& error)
      : runtime_error(from_message(nb::repr(error.value()))), exception(kept(error.value())) {}

  Value exception;
};

// From a thread without the GIL.
template <class F>
auto call_loader(F function) {
  const Locked locked;
  if (!locked) throw CancelledError("the interpreter is exiting");
  try {
    return function();
  } catch (const nb::python_error& error) {
    if (error.traceback()) PyException_SetTraceback(error.value().ptr(), error.traceback().ptr());
    throw LoaderError(error);
  }
}

template <class Work>
void await_loader(Work work) {
  try {
    interruptibly(work);
  } catch (const LoaderError& error) {
    const nb::object exception = kept_in(error.exception);
    PyErr_SetObject(exception.type().ptr(), exception.ptr());
    throw nb::python_error();
  }
}

class Cache {
 public:
  // `load` returns a shard and its bytes.
  Cache(nb::object load, std::uint64_t budget) {
    const auto run = [held = std::make_shared<const Held>(std::move(load))](std::int64_t client) {
      return call_loader([&] {
        const nb::object loaded = call_user(held->get(), nb::make_tuple(client));
        return training::Shard{kept(nb::object(loaded[0])), nb::cast<std::uint64_t>(loaded[1])};
      });
    };
    cache_ = std::make_unique<training::ShardCache>(run, budget);
  }

  // The loader may be blocked for good, or be the very thread that drops this. So another waits for it.
  ~Cache() {
    training::ShardCache* cache = cache_.release();
    try {
      std::thread([cache] { delete cache; }).detach();
    } catch (const std::system_error&) {
      // It stays, idle.
    }
  }

  training::ShardCache* operator->() const noexcept { return cache_.get(); }

 private:
  std::unique_ptr<training::ShardCache> cache_;
};

nb::object get_shard(const Cache& cache, std::int64_t client, std::optional<double> seconds) {
  const Duration timeout = to_duration(seconds);
  Value shard;
  await_loader([&] { shard = cache->get(client, timeout); });
  return kept_in(shard);
}

nb::object share_dataset(const Agent& agent, nb::handle load, const std::vector<int>& ranks,
                         std::optional<double> seconds) {
  const Duration timeout = to_duration(seconds);
  const auto run = [&] { return call_loader([&] { return to_tensor_dict(call_user(load, nb::tuple())); }); };
  training::TensorDict shared;
  await_loader([&] { shared = training::share_dataset(agent.in_cpp(), run, ranks, timeout); });
  return to_python(std::move(shared), agent.receiver());
}

}  // namespace

void bind_clients(nb::module_& module) {
  using Seed = std::uint64_t;
  const nb::call_guard<Unlocked> unlocked;
  module.def("sample_below",
             nb::overload_cast<std::int64_t, std::int64_t, Seed, Seed>(&training::sample_clients));
  module.def("sample_among", nb::overload_cast<Clients, std::int64_t, Seed, Seed>(&training::sample_clients));
  module.def("assign_clients", &training::assign_clients);
  module.def("share_dataset", &share_dataset, "agent"_a, "load"_a, "ranks"_a, "seconds"_a.none());
  nb::class_<Cache>(module, "ShardCache")
      .def(nb::init<nb::object, std::uint64_t>())
      .def(
          "assign",
          [](const Cache& cache, const Clients& clients, const std::vector<std::uint64_t>& bytes) {
            cache->assign(clients, bytes);
          },
          unlocked)
      .def("get", &get_shard, "client"_a, "seconds"_a.none())
      .def(
          "held", [](const Cache& cache) { return cache->held(); }, unlocked)
      .def(
          "bytes", [](const Cache& cache) { return cache->bytes(); }, unlocked);
}

}  // namespace tensorcall::python
