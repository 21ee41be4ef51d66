// The GIL. It is never held while the core is entered, so the two kinds of lock cannot wait for each other.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <utility>

#include <tensorcall/buffer.h>

#include "core/os/interruption.h"

namespace tensorcall::python {

namespace nb = nanobind;

bool holds_gil() noexcept;

// A scope without the GIL, on a thread that holds it.
class Unlocked {
 public:
  Unlocked() noexcept : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

 private:
  PyThreadState* const state_;
};

// A scope with the GIL, on any thread that does not hold it. False, and without the GIL, once the interpreter
// is exiting.
class Locked {
 public:
  Locked() noexcept;
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked();

  explicit operator bool() const noexcept { return held_; }

 private:
  bool held_ = false;
};

// A reference that any thread may drop. Without the GIL it is only set aside for the next thread that has it,
// so that nothing which moves bytes ever waits for Python.
class Held {
 public:
  Held() = default;
  explicit Held(nb::object object) noexcept : object_(object.release()) {}
  Held(Held&& other) noexcept : object_(std::exchange(other.object_, {})) {}
  Held& operator=(Held&&) = delete;
  ~Held();

  nb::handle get() const noexcept { return object_; }

 private:
  nb::handle object_;
};

// Makes a Python object the owner of a Buffer's bytes.
detail::Ref<detail::Storage> owned_by(nb::object owner);

// Runs Python's signal handlers during the current thread's waits, and ends those once one raises or
// `abandon` is set. It is made, and `rethrow` is called, with the GIL.
class Signals final : core::Interruption {
 public:
  static bool reach_this_thread() noexcept;

  explicit Signals(const std::atomic<bool>* abandon) noexcept : abandon_(abandon) {}
  void rethrow() const;

 private:
  bool ask() noexcept override;

  const std::atomic<bool>* const abandon_;
  bool raised_ = false;
};

// Runs `work` without the GIL. Ctrl-C ends its waits, and is then raised in place of its outcome.
template <class Work>
void interruptibly(Work&& work, const std::atomic<bool>* abandon = nullptr) {
  if (abandon == nullptr && !Signals::reach_this_thread()) {
    const Unlocked unlocked;
    return work();
  }
  const Signals signals(abandon);
  try {
    const Unlocked unlocked;
    work();
  } catch (const std::exception&) {
    signals.rethrow();
    throw;
  }
  signals.rethrow();
}

// Calls a user's function from one of the agent's threads.
nb::object call_user(nb::handle function, nb::handle args, nb::handle kwargs = {});
// The same for the next item of an iterator. Null at its end.
nb::object next_of_user(nb::handle iterator);

// Whether the interpreter is exiting, and this is not its main thread. Exit fails the calls of such threads,
// which should end as quietly as they do without this library.
bool must_end_quietly() noexcept;

void bind_gil(nb::module_& module);

}  // namespace tensorcall::python
