#include "python/native/serve/thread_modes.h"

#include <algorithm>
#include <array>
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

// PyTorch has no hooks on its setters. The function objects themselves are redirected, because a program may
// have imported one by name already, and torch.compile knows them by their identity.
class Redirection {
 public:
  // False if that function cannot be redirected.
  static bool add(nb::handle function, void (*note)()) noexcept {
    static constexpr auto kFills = []<std::size_t... index>(std::index_sequence<index...>) {
      return std::array{&fill<index>...};
    }
    (std::make_index_sequence<kSlots>());
    if (used_ == kSlots || !PyCFunction_Check(function.ptr())) return false;
    auto* object = reinterpret_cast<PyCFunctionObject*>(function.ptr());
    Slot& slot = slots_[used_];
    slot = {*object->m_ml, object->m_ml->ml_meth, note};
    if (!kFills[used_]()) return false;
    object->m_ml = &slot.definition;
    ++used_;
    return true;
  }

 private:
  struct Slot {
    PyMethodDef definition;
    PyCFunction original;
    void (*note)();
  };

  template <class To, class From>
  static To cast(From function) noexcept {
    return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
  }

  // Python does not tell a function which definition it was called by, so each slot has its own.
  template <std::size_t index, class... Arguments>
  static PyObject* forward(Arguments... arguments) {
    PyObject* result = cast<PyObject* (*)(Arguments...)>(slots_[index].original)(arguments...);
    slots_[index].note();
    return result;
  }

  template <std::size_t index>
  static bool fill() noexcept {
    PyMethodDef& definition = slots_[index].definition;
    switch (definition.ml_flags) {
      case METH_O:
      case METH_NOARGS:
        definition.ml_meth = &forward<index, PyObject*, PyObject*>;
        return true;
      case METH_VARARGS | METH_KEYWORDS:
        definition.ml_meth = cast<PyCFunction>(&forward<index, PyObject*, PyObject*, PyObject*>);
        return true;
      case METH_FASTCALL | METH_KEYWORDS:
        definition.ml_meth =
            cast<PyCFunction>(&forward<index, PyObject*, PyObject* const*, Py_ssize_t, PyObject*>);
        return true;
      default:
        return false;
    }
  }

  static constexpr std::size_t kSlots = 24;
  static inline std::array<Slot, kSlots> slots_;
  static inline std::size_t used_ = 0;
};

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
    Redirection::add(module.attr("torch").attr("_C").attr("set_num_threads"), [] { ++count_changes; });
    for (const nb::handle setter : module.attr("SETTERS"))
      sees_all_setters_ &= Redirection::add(setter, [] { may_have_changed = true; });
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
