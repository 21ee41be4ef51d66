#include "python/native/log.h"

#include <string>

#include "python/native/errors.h"

namespace tensorcall::python {
namespace {

void write(LogLevel level, std::string_view line) noexcept {
  const Locked locked;
  if (!locked) return;
  try {
    // DEBUG is 10, INFO 20, and so on.
    const int number = 10 * (static_cast<int>(level) + 1);
    call_user(nb::module_::import_("tensorcall._log").attr("logger").attr("log"),
              nb::make_tuple(number, to_message(line)));
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("tensorcall's log");
  }
}

}  // namespace

void log_line(GilTaskQueue& tasks, LogLevel level, std::string_view line) {
  const bool is_users_thread = PyGILState_GetThisThreadState() != nullptr && !tasks.run_on_current_thread();
  if (is_users_thread) return write(level, line);
  tasks.post(detail::make_task([level, line = std::string(line)] { write(level, line); }));
}

}  // namespace tensorcall::python
