#include "python/native/references.h"

#include <nanobind/stl/string.h>

#include <fmt/core.h>

#include "python/native/serve/reply.h"

namespace tensorcall::python {
namespace {

nb::handle reference_type;
nb::handle subject_type;

// A class goes by its name, since a method can be served while its class is still being defined.
std::uint64_t id_of_name(nb::handle module, nb::handle qualname) {
  return (static_cast<std::uint64_t>(nb::hash(module)) * 31 + nb::hash(qualname)) | 1;
}

std::uint64_t id_of_class(nb::handle cls) {
  auto* type = reinterpret_cast<PyTypeObject*>(cls.ptr());
  PyObject* module = PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) != 0
                         ? PyDict_GetItemString(type->tp_dict, "__module__")
                         : nullptr;
  if (module == nullptr || !PyUnicode_CheckExact(module)) return reinterpret_cast<std::uintptr_t>(type);
  return id_of_name(module, reinterpret_cast<PyHeapTypeObject*>(type)->ht_qualname);
}

class KeptObject final : public detail::ObjectBody {
 public:
  KeptObject(nb::handle object, nb::handle classes)
      : object_(std::in_place, nb::borrow(object)),
        classes_(nb::borrow(classes)),
        class_name_(Py_TYPE(object.ptr())->tp_name) {
    for (const nb::handle cls : nb::borrow<nb::tuple>(Py_TYPE(object.ptr())->tp_mro))
      class_ids_.push_back(id_of_class(cls));
  }

  // An idle server may not take the GIL again for long, and the memory is wanted now.
  ~KeptObject() override {
    if (holds_gil()) return;
    const Locked locked;
    object_.reset();
  }

  nb::handle get() const noexcept { return object_->get(); }

  std::span<const std::uint64_t> classes() const noexcept override { return class_ids_; }
  std::string class_name() const override { return class_name_; }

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
  const std::string class_name_;
  detail::SmallVector<std::uint64_t, 4> class_ids_;
};

detail::ReferenceId id_of(const Reference& reference) { return detail::ReferenceBody::in(reference).id; }

}  // namespace

const Reference* reference_in(nb::handle object) noexcept {
  return object.type().is(reference_type) ? nb::inst_ptr<Reference>(object) : nullptr;
}

// The handle keeps its subject alive.
const Subject* subject_in(nb::handle object) noexcept {
  if (object.type().is(subject_type)) return nb::inst_ptr<Subject>(object);
  const nb::object own = nb::getattr(object, "_tensorcall_subject", nb::none());
  return own.type().is(subject_type) ? nb::inst_ptr<Subject>(own) : nullptr;
}

Value kept(nb::handle object, nb::handle classes) {
  return detail::ValueAccess::make(Value::Kind::object, detail::make_ref<const KeptObject>(object, classes));
}

nb::object kept_in(const Value& object) {
  return nb::borrow(detail::ValueAccess::body<KeptObject>(object).get());
}

void bind_references(nb::module_& module) {
  const auto same = [](nb::handle self, const nb::args& /*memo*/) { return nb::borrow(self); };
  module.def("class_id", &id_of_class);
  module.def("class_id", &id_of_name);
  subject_type = nb::class_<Subject>(module, "Subject")
                     .def(nb::init<Reference>())
                     .def_ro("reference", &Subject::reference, nb::rv_policy::copy);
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
          .def("__await__",
               [](nb::handle self) {
                 return nb::module_::import_("tensorcall._lifetime")
                     .attr("caller_of")(self)
                     .attr("fetch_async")(self)
                     .attr("__await__")();
               })
          .def("__copy__", same)
          .def("__deepcopy__", same)
          .def("__reduce__", [](const Reference& /*self*/) {
            throw SerializationError(
                "a reference means nothing outside its group, and cannot be stored: fetch its value");
          });
}

}  // namespace tensorcall::python
