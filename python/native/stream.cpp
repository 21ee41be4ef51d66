#include "python/native/stream.h"

#include "python/native/errors.h"

namespace tensorcall::python {

Items::Items(detail::Ref<rpc::ItemReceiver> source, const Receiver& receiver,
             std::shared_ptr<GilTaskQueue> urgent, nb::object into)
    : source_(std::move(source)),
      urgent_(std::move(urgent)),
      receiver_(receiver),
      classes_(nb::borrow(receiver.classes)),
      into_(std::move(into)) {}

Items::~Items() {
  if (!source_ || source_->call().lineage().forked()) {
    std::ignore = source_.leak();
    return;
  }
  const Unlocked unlocked;
  source_ = {};
}

// Signals are looked at only if there is no item, since one that had been taken would be lost.
nb::object Items::take(bool waits, nb::handle otherwise) {
  using Found = detail::ItemSource::Found;
  Value item;
  Found found = Found::nothing_yet;
  try {
    while (true) {
      if (const Unlocked unlocked; (found = source_->take(item)) != Found::nothing_yet || !waits) break;
      interruptibly([&] { source_->wait(); });
    }
  } catch (const RemoteError& error) {
    raise_rebuilt(error, receiver_);
  }
  if (found != Found::item) return found == Found::end ? nb::object() : nb::borrow(otherwise);
  try {
    return to_python(item, receiver_, into_);
  } catch (...) {
    close();
    rethrow_in("cannot read an item of the " + source_->call().describe(), true);
  }
}

Pending Items::when_ready() {
  detail::Ref<detail::Pending> signal;
  {
    const Unlocked unlocked;
    signal = source_->when_ready();
  }
  return {std::move(signal), receiver_, urgent_};
}

void Items::close() {
  const Unlocked unlocked;
  source_->close();
}

void bind_items(nb::module_& module) {
  const auto or_stop = [](nb::object item, PyObject* stop) {
    if (item) return item;
    PyErr_SetNone(stop);
    throw nb::python_error();
  };
  nb::class_<Items>(module, "Items")
      .def("next", [=](Items& self) { return or_stop(self.take(true), PyExc_StopIteration); })
      .def("next_or",
           [=](Items& self, nb::handle otherwise) {
             return or_stop(self.take(false, otherwise), PyExc_StopAsyncIteration);
           })
      .def("when_ready", &Items::when_ready)
      .def("close", &Items::close);
}

}  // namespace tensorcall::python
