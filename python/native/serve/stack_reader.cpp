#include "python/native/serve/stack_reader.h"

#include <pthread.h>

#include <mutex>
#include <system_error>
#include <thread>

#include <fmt/core.h>

#include "core/trace/text.h"
#include "python/native/errors.h"

namespace tensorcall::python {
namespace {

// `top` waits for a member for twice as long.
constexpr Duration kStacksTimeout = std::chrono::milliseconds(500);

Value plain_stacks(nb::handle object) {
  if (nb::isinstance<nb::int_>(object)) return nb::cast<std::int64_t>(object);
  if (nb::isinstance<nb::str>(object)) return core::escaped_name(from_message(object));
  if (nb::isinstance<nb::dict>(object)) {
    std::vector<Value::Entry> entries;
    for (const auto [key, value] : nb::borrow<nb::dict>(object))
      entries.emplace_back(plain_stacks(key), plain_stacks(value));
    return Value::dict(std::move(entries));
  }
  std::vector<Value> items;
  for (const nb::handle item : object) items.push_back(plain_stacks(item));
  return Value::list(std::move(items));
}

// Some releases of Python deadlock if a collection starts while they list their threads.
nb::object current_frames() {
  const nb::object function = nb::module_::import_("sys").attr("_current_frames");
  const bool was_collecting = PyGC_Disable() != 0;
  PyObject* frames = PyObject_CallNoArgs(function.ptr());
  if (was_collecting) PyGC_Enable();
  return checked(frames);
}

class StackReader {
 public:
  Value read(const std::vector<std::uint64_t>& owners, bool with_frames) {
    const core::Time deadline = core::after(kStacksTimeout);
    while (true) {
      std::unique_lock lock(mutex_);
      const bool is_own = !last_ || last_->ready();
      try {
        if (is_own) last_ = start(owners, with_frames);
      } catch (const std::system_error&) {
        return "it cannot start a thread to read them";
      }
      const detail::Ref<Reading> reading = last_;
      lock.unlock();
      if (!reading->sleep(std::min(deadline, reading->start + kStacksTimeout) - core::Clock::now())) {
        return fmt::format("{} {:.1f} s",
                           reading->has_gil.get() ? "its interpreter is so busy that reading them has taken"
                                                  : "a thread has kept the GIL for at least",
                           core::seconds(core::Clock::now() - reading->start));
      }
      if (is_own) return reading->result;
    }
  }

 private:
  struct Reading final : detail::Pending {
    const core::Time start = core::Clock::now();
    rpc::Mark<bool> has_gil;
    Value result = "its interpreter is exiting";
  };

  static detail::Ref<Reading> start(const std::vector<std::uint64_t>& owners, bool with_frames) {
    auto reading = detail::make_ref<Reading>();
    std::thread([=] {
      ::pthread_setname_np(::pthread_self(), "tc-stacks");
      if (const Locked locked; locked) {
        reading->has_gil.set(true);
        reading->result = ask_python(owners, with_frames);
      }
      reading->finish();
    }).detach();
    return reading;
  }

  static Value ask_python(const std::vector<std::uint64_t>& owners, bool with_frames) try {
    nb::list wanted;
    for (const std::uint64_t owner : owners) wanted.append(owner);
    const nb::object read = nb::module_::import_("tensorcall._stacks").attr("read");
    return plain_stacks(call_user(read, nb::make_tuple(current_frames(), wanted, with_frames)));
  } catch (const std::exception& error) {
    return "reading them has failed: " + core::escaped_name(error.what());
  }

  std::mutex mutex_;
  // So there is at most one thread that waits for the GIL.
  detail::Ref<Reading> last_;
};

}  // namespace

rpc::Engine::ReadStacks make_stack_reader() {
  return std::bind_front(&StackReader::read, std::make_shared<StackReader>());
}

}  // namespace tensorcall::python
