#include "python/native/references.h"

#include <nanobind/stl/string.h>

#include <fmt/core.h>

#include "python/native/serve/reply.h"

namespace tensorcall::python {
namespace {

nb::handle reference_type;

class KeptObject final : public detail::ObjectBody {
 public:
  KeptObject(nb::handle object, nb::handle classes) noexcept
      : object_(std::in_place, nb::borrow(object)), classes_(nb::borrow(classes)) {}

  // An idle server may not take the GIL again for long, and the memory is wanted now.
  ~KeptObject() override {
    if (holds_gil()) return;
    const Locked locked;
    object_.reset();
  }

  nb::handle get() const noexcept { return object_->get(); }

  void fetch(detail::Invocation& invocation) const override {
    const Locked locked;
    if (!locked) throw SerializationError("the owner is exiting");
    // The holders of the reference can reach it.
    const nb::object reachable = nb::borrow(get());
    Reply(static_cast<rpc::Answer&>(invocation), reachable, classes_.get(), false).send();
  }

 private:
  std::optional<Held> object_;
  const Held classes_;
};

detail::ReferenceId id_of(const Reference& reference) { return detail::ReferenceBody::in(reference).id; }

}  // namespace

const Reference* reference_in(nb::handle object) noexcept {
  return object.type().is(reference_type) ? nb::inst_ptr<Reference>(object) : nullptr;
}

Value kept(nb::handle object, nb::handle classes) {
  return detail::ValueAccess::make(Value::Kind::object, detail::make_ref<const KeptObject>(object, classes));
}

nb::object kept_in(const Value& object) {
  return nb::borrow(detail::ValueAccess::body<KeptObject>(object).get());
}

void bind_references(nb::module_& module) {
  const auto same = [](nb::handle self, const nb::args& /*memo*/) { return nb::borrow(self); };
  reference_type =
      nb::class_<Reference>(module, "Reference", "Keeps a value alive on its owner. Any thread may use it.",
                            nb::is_final())
          .def_prop_ro("owner", &Reference::owner, "The owner's rank.")
          .def(
              "__eq__", [](const Reference& self, const Reference& other) { return self == other; },
              nb::is_operator())
          .def("__hash__", [](const Reference& self) { return id_of(self).creator + id_of(self).number; })
          .def("__repr__",
               [](const Reference& self) {
                 return fmt::format("<tensorcall.Reference {:x}.{} on rank {}>", id_of(self).creator,
                                    id_of(self).number, self.owner());
               })
          .def("__copy__", same)
          .def("__deepcopy__", same)
          .def("__reduce__", [](const Reference& /*self*/) {
            throw SerializationError(
                "a reference means nothing outside its group, and cannot be stored: fetch its value");
          });
}

}  // namespace tensorcall::python
