#include "python/native/gil.h"

#include <cxxabi.h>
#include <unistd.h>

#include <exception>
#include <memory>
#include <set>
#include <thread>

namespace tensorcall::python {
namespace {

using namespace std::chrono_literals;

// How long exit waits for handlers to unwind.
constexpr Duration kExitGrace = 1s;

std::atomic<unsigned long> main_thread{0};

std::atomic<bool> is_exiting{false};
// Sequentially consistent: either a thread that enters sees `is_barred`, or exit sees that thread.
std::atomic<bool> is_barred{false};
std::atomic<int> threads_inside{0};

bool enter() noexcept {
  ++threads_inside;
  if (!is_barred) return true;
  --threads_inside;
  return false;
}

// A finalizing interpreter ends every other thread that asks for the GIL by unwinding its stack. That would
// run destructors without the GIL, and abort at the first `noexcept`. Such a thread stops here instead.
[[noreturn]] void park() noexcept {
  while (true) ::pause();
}

// The runtime has no object to bind this exception's reference to, which UndefinedBehaviorSanitizer would
// report.
template <class F>
[[gnu::no_sanitize("undefined")]] auto parking(F function) noexcept {
  try {
    return function();
  } catch (const abi::__forced_unwind&) {
    park();
  }
}

// References that were dropped without the GIL.
struct Orphan {
  PyObject* object;
  Orphan* next;
};
// Release and acquire: the list's nodes.
std::atomic<Orphan*> orphans{nullptr};

int drop_orphans(void* /*unused*/) noexcept {
  for (Orphan* next = orphans.exchange(nullptr, std::memory_order_acquire); next != nullptr;) {
    const std::unique_ptr<Orphan> orphan(std::exchange(next, next->next));
    Py_DECREF(orphan->object);
  }
  return 0;
}

void take_gil(PyThreadState* state) noexcept {
  parking([&] { PyEval_RestoreThread(state); });
  if (orphans.load(std::memory_order_relaxed) != nullptr) drop_orphans(nullptr);
}

// The ids of the agents' threads that Python knows. Guarded by the GIL, and never destroyed.
std::set<unsigned long>& residents() {
  static auto& ids = *new std::set<unsigned long>;
  return ids;
}

// Keeps a thread's Python state until the thread ends: making one costs more than a call does.
class Resident {
 public:
  Resident() noexcept {
    parking([] { return PyGILState_Ensure(); });
    residents().insert(PyThread_get_thread_ident());
    state = PyEval_SaveThread();
  }
  Resident(const Resident&) = delete;
  Resident& operator=(const Resident&) = delete;
  ~Resident() {
    if (!enter()) return;
    take_gil(state);
    residents().erase(PyThread_get_thread_ident());
    PyGILState_Release(PyGILState_UNLOCKED);
    --threads_inside;
  }

  PyThreadState* state;
};

class PythonStorage final : public detail::Storage {
 public:
  explicit PythonStorage(nb::object owner) noexcept : owner_(std::move(owner)) {}

  bool can_be_given() const noexcept override { return false; }

 private:
  const Held owner_;
};

// Once every agent has left: raises SystemExit in the handlers that still run, and gives them a moment to
// end.
void end_handlers() {
  is_barred = true;
  for (const unsigned long id : residents()) PyThreadState_SetAsyncExc(id, PyExc_SystemExit);
  const Unlocked unlocked;
  const core::Time deadline = core::after(kExitGrace);
  while (threads_inside != 0 && core::Clock::now() < deadline) std::this_thread::sleep_for(1ms);
  if (threads_inside == 0) return;
  // One that is deep in another extension, such as in a long PyTorch operation, will meet that extension's
  // `noexcept` before it reaches `parking`.
  static const std::terminate_handler next = std::set_terminate([] {
    if (PyThread_get_thread_ident() != main_thread) park();
    next();
  });
}

}  // namespace

#ifdef __GLIBC__
// Registers this module's `thread_local` destructors with glibc itself. Some builds of libstdc++, such as
// conda's older ones, run them from a pthread key instead, and by then Python has forgotten a Resident's
// thread.
using Destructor = void (*)(void*);
int register_with_glibc(Destructor destructor, void* object, void* module) asm("__cxa_thread_atexit_impl");
int at_thread_exit(Destructor destructor, void* object, void* module) asm("__cxa_thread_atexit");
int at_thread_exit(Destructor destructor, void* object, void* module) {
  return register_with_glibc(destructor, object, module);
}
#endif

bool holds_gil() noexcept {
#if PY_VERSION_HEX >= 0x030D0000
  const PyThreadState* running = PyThreadState_GetUnchecked();
#else
  const PyThreadState* running = _PyThreadState_UncheckedGet();
#endif
  return running != nullptr && running == PyGILState_GetThisThreadState();
}

Unlocked::~Unlocked() { take_gil(state_); }

Locked::Locked() noexcept {
  if (!enter()) return;
  PyThreadState* state = PyGILState_GetThisThreadState();
  if (state == nullptr) {
    thread_local const Resident resident;
    state = resident.state;
  }
  take_gil(state);
  held_ = true;
}

Locked::~Locked() {
  if (!held_) return;
  PyEval_SaveThread();
  --threads_inside;
}

Held::~Held() {
  if (!object_) return;
  if (holds_gil()) {
    object_.dec_ref();
    return;
  }
  Orphan* first = orphans.load(std::memory_order_relaxed);
  auto* orphan = new Orphan{object_.ptr(), first};  // NOLINT(bugprone-unhandled-exception-at-new)
  while (!orphans.compare_exchange_weak(first, orphan, std::memory_order_release, std::memory_order_relaxed))
    orphan->next = first;
  // In case no thread comes through here again.
  if (first == nullptr && enter()) {
    Py_AddPendingCall(&drop_orphans, nullptr);
    --threads_inside;
  }
}

detail::Ref<detail::Storage> owned_by(nb::object owner) {
  return detail::make_ref<PythonStorage>(std::move(owner));
}

bool Signals::reach_this_thread() noexcept {
  return PyThread_get_thread_ident() == main_thread.load(std::memory_order_relaxed);
}

void Signals::rethrow() const {
  if (raised_) throw nb::python_error();
}

bool Signals::ask() noexcept {
  if (reach_this_thread()) {
    take_gil(PyGILState_GetThisThreadState());
    raised_ = PyErr_CheckSignals() != 0;
    PyEval_SaveThread();
  }
  return raised_ || (abandon_ != nullptr && *abandon_);
}

nb::object call_user(nb::handle function, nb::handle args, nb::handle kwargs) {
  PyObject* result = parking([&] { return PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr()); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object next_of_user(nb::handle iterator) {
  PyObject* item = parking([&] { return PyIter_Next(iterator.ptr()); });
  if (item == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return nb::steal(item);
}

bool must_end_quietly() noexcept { return is_exiting && !Signals::reach_this_thread(); }

void bind_gil(nb::module_& module) {
  main_thread =
      nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  module.def("begin_exit", [] { is_exiting = true; });
  module.def("end_handlers", &end_handlers);
  module.def("after_fork", [] {
    main_thread = PyThread_get_thread_ident();
    threads_inside = 0;
    residents().clear();
  });
}

}  // namespace tensorcall::python
