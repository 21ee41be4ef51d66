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

// Whether a setter has been called on this thread since it was last seen to have the defaults.
thread_local constinit bool may_have_changed = true;

struct Redirection {
  // First, so that the function leads here.
  PyMethodDef definition;
  PyObject* original;
  void (*note)();
};

// PyTorch has no hooks on its setters. The function object itself is redirected, because a program may have
// imported it by name already. Its C function stays, since its hash comes from that, and torch.compile looks
// it up in dicts. Returns false if it is no built-in function.
bool call_after(nb::handle setter, void (*note)()) {
  if (!PyCFunction_CheckExact(setter.ptr())) return false;
  auto* function = reinterpret_cast<PyCFunctionObject*>(setter.ptr());
  nb::object original = checked(PyCFunction_NewEx(function->m_ml, function->m_self, function->m_module));
  // It is never freed, as the function is not.
  auto* redirection = new Redirection{*function->m_ml, original.release().ptr(), note};
  // The interpreter calls the C function directly unless there is a further flag. This one has no effect.
  redirection->definition.ml_flags |= METH_COEXIST;
  function->m_ml = &redirection->definition;
  function->vectorcall = [](PyObject* self, PyObject* const* arguments, std::size_t count, PyObject* names) {
    const auto* own = reinterpret_cast<Redirection*>(reinterpret_cast<PyCFunctionObject*>(self)->m_ml);
    PyObject* result = PyObject_Vectorcall(own->original, arguments, count, names);
    own->note();
    return result;
  };
  return true;
}

// The module tensorcall._torch_modes.
class TorchModes {
 public:
  // Null unless the program has imported PyTorch.
  static const TorchModes* if_imported() {
    static const TorchModes* instance = nullptr;
    if (instance == nullptr && Torch::if_imported() != nullptr) {
      // Importing lets other threads run, and one of them may get here first.
      const nb::module_ module = nb::module_::import_("tensorcall._torch_modes");
      if (instance == nullptr) instance = new TorchModes(module);
    }
    return instance;
  }

  void follow_thread_count() const { module_.attr("torch").attr("init_num_threads")(); }

  bool has_defaults() const {
    if (!std::ranges::all_of(probes_, &Probe::is_default)) return false;
    if (!may_have_changed) return true;
    if (!std::ranges::all_of(probes_after_setters_, &Probe::is_default)) return false;
    may_have_changed = !sees_all_setters_;
    return true;
  }

  void reset() const { call_user(module_.attr("reset"), nb::tuple()); }

 private:
  struct Probe {
    bool is_default() const {
      return checked(PyObject_Vectorcall(function.ptr(), &PyTuple_GET_ITEM(arguments.ptr(), 0),
                                         PyTuple_GET_SIZE(arguments.ptr()), nullptr))
          .is(expected);
    }

    nb::object function, arguments, expected;
  };

  static std::vector<Probe> probes_in(nb::handle table) {
    std::vector<Probe> probes;
    for (const nb::handle probe : table) probes.push_back({probe[0], probe[1], probe[2]});
    return probes;
  }

  explicit TorchModes(const nb::module_& module)
      : module_(module),
        probes_(probes_in(module.attr("PROBES"))),
        probes_after_setters_(probes_in(module.attr("PROBES_AFTER_SETTERS"))) {
    // A thread reads the process's count once.
    call_after(module.attr("torch").attr("_C").attr("set_num_threads"), [] { ++count_changes; });
    for (const nb::handle setter : module.attr("SETTERS"))
      sees_all_setters_ &= call_after(setter, [] { may_have_changed = true; });
  }

  const nb::module_ module_;
  const std::vector<Probe> probes_, probes_after_setters_;
  bool sees_all_setters_ = true;
};

bool has_default_modes() {
  const TorchModes* modes = TorchModes::if_imported();
  return modes == nullptr || modes->has_defaults();
}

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
    if (!has_default_modes()) TorchModes::if_imported()->reset();
  });
}

void bind_thread_modes(nb::module_& module) {
  module.def("follow_thread_count", &follow_thread_count);
  module.def("has_default_modes", &has_default_modes);
}

}  // namespace tensorcall::python
