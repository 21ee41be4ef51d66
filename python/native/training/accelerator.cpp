#include <nanobind/stl/optional.h>

#include <tensorcall/detail/accelerator.h>
#include <tensorcall/detail/value_access.h>

#include "python/native/convert/landing.h"
#include "python/native/convert/numpy.h"
#include "python/native/training/bindings.h"
#include "python/native/training/runs.h"

namespace tensorcall::python {
namespace {

// Not by `clone`, which looks for Ctrl-C and would take the GIL a second time.
template <class T>
nb::object array_of(std::span<const T> elements) {
  return make_array(Tensor::from(std::vector(elements.begin(), elements.end()), {elements.size()}));
}

template <class T>
std::vector<T> elements_of(nb::handle array) {
  const Tensor tensor = to_tensor(array, "an accelerator's result");
  return {tensor.data<T>(), tensor.data<T>() + tensor.numel()};
}

// Forwards to a tensorcall.training._accelerator.Accelerator. It is called without the GIL.
class PythonAccelerator final : public detail::Accelerator {
 public:
  explicit PythonAccelerator(nb::object object) noexcept : object_(std::move(object)) {}

  std::span<std::byte> window(std::size_t size) override {
    return with_gil_(
        [&] { return to_tensor(object_.get().attr("window")(size), "a window").buffer().bytes(); });
  }
  void read(const Batch& batch) override {
    with_gil_([&] { call("read", batch); });
  }
  void write(const Batch& batch) override {
    with_gil_([&] { call("write", batch); });
  }
  bool computes(std::size_t tensor) override {
    return with_gil_([&] { return nb::cast<bool>(object_.get().attr("computes")(tensor)); });
  }
  std::vector<std::int64_t> sum(const Batch& batch, std::span<const std::int32_t> keys) override {
    return with_gil_([&] { return elements_of<std::int64_t>(call("sum", batch, array_of(keys))); });
  }
  std::optional<Flips> compare(const Batch& batch, std::size_t most) override {
    return with_gil_([&]() -> std::optional<Flips> {
      const nb::object found = call("compare", batch, most);
      if (found.is_none()) return std::nullopt;
      return Flips{elements_of<std::int64_t>(nb::object(found[0])),
                   elements_of<std::uint8_t>(nb::object(found[1]))};
    });
  }
  void flip(const Batch& batch, const Flips& flips) override {
    with_gil_(
        [&] { call("flip", batch, array_of(std::span(flips.positions)), array_of(std::span(flips.bits))); });
  }
  void synchronize(std::size_t tensor) override {
    with_gil_([&] { object_.get().attr("synchronize")(tensor); });
  }
  Device buffer_device(std::size_t tensor) override {
    const auto gpu =
        with_gil_([&] { return nb::cast<std::optional<int>>(object_.get().attr("gpu_of")(tensor)); });
    return gpu ? Device::cuda(*gpu) : Device::cpu();
  }
  void pack(const Batch& batch, const Tensor& buffer) override {
    with_gil_([&] { call("pack", batch, view_of(Value(buffer), detail::kTorch)); });
  }
  void unpack(const Batch& batch, const Tensor& buffer) override {
    with_gil_([&] { call("unpack", batch, view_of(Value(buffer), detail::kTorch)); });
  }

 private:
  template <class... Args>
  nb::object call(const char* method, const Batch& batch, const Args&... args) const {
    return object_.get().attr(method)(Runs(batch.runs), batch.size, args...);
  }

  const WithGil with_gil_;
  const Held object_;
};

}  // namespace

std::shared_ptr<detail::Accelerator> accelerator_for(nb::handle named_tensors) {
  return std::make_shared<PythonAccelerator>(
      nb::module_::import_("tensorcall.training._accelerator").attr("Accelerator")(named_tensors));
}

}  // namespace tensorcall::python
