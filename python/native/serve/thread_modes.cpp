#include "python/native/serve/thread_modes.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "python/native/convert/torch.h"
#include "python/native/errors.h"

namespace tensorcall::python {
namespace {

// Taking up the count empties oneDNN's cache, so a thread does that only after a change. Guarded by the GIL.
std::uint64_t count_changes = 1;
thread_local constinit std::uint64_t count_changes_seen = 0;

// A thread reads the process's count once, and PyTorch does not say when that changes. The function object
// itself is redirected, because a program may have imported it by name already.
void watch_thread_count(nb::handle set_num_threads) {
  static PyCFunction original = nullptr;
  static PyMethodDef watched;
  auto* function = reinterpret_cast<PyCFunctionObject*>(set_num_threads.ptr());
  if (original != nullptr || !PyCFunction_Check(set_num_threads.ptr()) || function->m_ml->ml_flags != METH_O)
    return;
  watched = *function->m_ml;
  original = std::exchange(watched.ml_meth, [](PyObject* self, PyObject* count) {
    PyObject* result = original(self, count);
    ++count_changes;
    return result;
  });
  function->m_ml = &watched;
}

// The module tensorcall._torch_modes.
class TorchModes {
 public:
  // Null unless the program has imported PyTorch. Two threads may each make one, and the spare is harmless.
  static const TorchModes* if_imported() {
    static const TorchModes* instance = nullptr;
    if (instance == nullptr && Torch::if_imported() != nullptr) instance = new TorchModes;
    return instance;
  }

  void follow_thread_count() const { module_.attr("torch").attr("init_num_threads")(); }

  void reset_if_changed() const {
    const auto is_default = [](const Probe& probe) {
      PyObject* arguments = probe.arguments.ptr();
      return checked(PyObject_Vectorcall(probe.function.ptr(), &PyTuple_GET_ITEM(arguments, 0),
                                         PyTuple_GET_SIZE(arguments), nullptr))
          .is(probe.expected);
    };
    if (!std::ranges::all_of(probes_, is_default)) call_user(module_.attr("reset"), nb::tuple());
  }

 private:
  struct Probe {
    nb::object function, arguments, expected;
  };

  TorchModes() : module_(nb::module_::import_("tensorcall._torch_modes")) {
    for (const nb::handle probe : module_.attr("PROBES")) probes_.push_back({probe[0], probe[1], probe[2]});
    watch_thread_count(module_.attr("torch").attr("_C").attr("set_num_threads"));
  }

  const nb::module_ module_;
  std::vector<Probe> probes_;
};

void follow_thread_count() {
  if (count_changes_seen == count_changes) return;
  if (const TorchModes* modes = TorchModes::if_imported()) {
    count_changes_seen = count_changes;
    modes->follow_thread_count();
  }
}

template <class Work>
void reporting(Work work) noexcept {
  try {
    work();
  } catch (nb::python_error& error) {
    if (!must_end_quietly()) error.discard_as_unraisable("tensorcall, while it reset PyTorch's modes");
  }
}

}  // namespace

DefaultModes::DefaultModes() noexcept { reporting(follow_thread_count); }

DefaultModes::~DefaultModes() {
  reporting([] {
    if (const TorchModes* modes = TorchModes::if_imported()) modes->reset_if_changed();
  });
}

void bind_thread_modes(nb::module_& module) { module.def("follow_thread_count", &follow_thread_count); }

}  // namespace tensorcall::python
