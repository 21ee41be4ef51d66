#include "python/native/snapshot.h"

#include <nanobind/stl/string_view.h>

#include <unordered_map>
#include <vector>

#include <tensorcall/detail/value_access.h>

#include "python/native/allocations.h"
#include "python/native/exposure.h"
#include "python/native/numpy.h"
#include "python/native/served_call.h"
#include "python/native/torch.h"
#include "rpc/engine.h"

namespace tensorcall::python {
namespace {

using detail::ValueAccess;

// A method in Python may leave out any of an object's attributes, such as a large cache. These are known not
// to.
bool may_leave_out(nb::handle type, const char* method) {
  const nb::object function = nb::getattr(type, method, nb::none());
  if (!PyFunction_Check(function.ptr())) return false;
  std::string_view module;
  const nb::object name = function.attr("__module__");
  nb::try_cast(name, module);
  return module != "dataclasses" && module != "torch.nn.modules.module" && module != "torch.optim.optimizer";
}

// Whether a message with an instance has all that the instance refers to, and copies it.
bool sends_contents(PyTypeObject* type) {
  if (!PyType_IS_GC(type)) return false;
  if (PyType_FastSubclass(type,
                          Py_TPFLAGS_LIST_SUBCLASS | Py_TPFLAGS_TUPLE_SUBCLASS | Py_TPFLAGS_DICT_SUBCLASS))
    return true;
  const nb::module_ values = nb::module_::import_("tensorcall._values");
  if (values.attr("Borrowed").is(type) || values.attr("Shared").is(type)) return false;
  if (may_leave_out(type, "__reduce_ex__") || may_leave_out(type, "__reduce__") ||
      may_leave_out(type, "__getstate__"))
    return false;
  PyTypeObject* base = type;
  while ((base->tp_flags & Py_TPFLAGS_HEAPTYPE) != 0) base = base->tp_base;
  // Functions, classes and modules travel by name, and have no such method of their own.
  return base == &PyBaseObject_Type ||
         !nb::getattr(base, "__reduce__").is(nb::getattr(&PyBaseObject_Type, "__reduce__"));
}

// Finds the memory that a message will have, and that other threads can reach.
class Search {
 public:
  Search(nb::handle root, bool is_shared) : unvisited_{{nb::borrow(root), is_shared}} {
    while (!unvisited_.empty()) {
      const Found next = std::move(unvisited_.back());
      unvisited_.pop_back();
      visit(next);
    }
  }

  std::vector<Buffer> memory;

 private:
  struct Found {
    nb::object object;
    bool is_shared;
  };

  void visit(const Found& found) {
    const auto& [object, is_shared] = found;
    if (const std::optional<Value> array = read_array(object))
      return add(*array, [&] { return !found.is_shared && has_memory_to_itself(found.object); });
    if (const std::optional<Value> tensor = read_host_tensor(object)) {
      return add(*tensor, [&] {
        return !found.is_shared &&
               Torch::if_imported()->has_memory_to_itself(found.object, ValueAccess::tensor(*tensor));
      });
    }
    PyTypeObject* type = Py_TYPE(object.ptr());
    const auto [known, is_new] = sends_contents_.try_emplace(type);
    if (is_new) known->second = sends_contents(type);
    is_in_shared_ = is_shared;
    if (known->second) type->tp_traverse(object.ptr(), &Search::on_reference, this);
  }

  static int on_reference(PyObject* object, void* search) {
    auto& self = *static_cast<Search*>(search);
    if (PyUnicode_CheckExact(object) || PyLong_CheckExact(object) || PyFloat_CheckExact(object)) return 0;
    const bool has_others = Py_REFCNT(object) != 1;
    if (!has_others || self.seen_.try_emplace(object, nb::borrow(object)).second)
      self.unvisited_.push_back({nb::borrow(object), has_others || self.is_in_shared_});
    return 0;
  }

  static std::optional<Value> read_host_tensor(nb::handle object) {
    const Torch* torch = Torch::if_imported();
    return torch != nullptr ? torch->read_on_host(object) : std::nullopt;
  }

  // A view with wide gaps would cost many times its elements.
  template <class IsUnreachable>
  void add(const Value& tensor, IsUnreachable is_unreachable) {
    const detail::TensorBody& body = ValueAccess::tensor(tensor);
    if (body.buffer.size() <= 2 * body.nbytes && !(body.nbytes >= kWorthAsking && is_unreachable()))
      memory.push_back(body.buffer);
  }

  std::vector<Found> unvisited_;
  std::unordered_map<PyObject*, nb::object> seen_;
  std::unordered_map<PyTypeObject*, bool> sends_contents_;
  bool is_in_shared_ = false;
};

}  // namespace

Snapshot::Snapshot(rpc::Link& link, nb::handle root, bool is_shared) {
  for (Buffer& memory : Search(root, is_shared).memory) {
    if (memory.size() != 0) copies_.try_emplace({memory.data(), memory.size()}, std::move(memory));
  }
  Frame frame;
  for (const auto& [place, memory] : copies_) frame.parts.push_back({memory});
  link.engine().capturer().capture_for(link.send_allocator(), frame, {});
  // The originals stay, so that no other tensor can take their addresses.
  const Frame::Part* part = frame.parts.begin();
  for (auto& [place, memory] : copies_) originals_.push_back(std::exchange(memory, part++->buffer));
}

std::optional<Value> Snapshot::of(const Value& tensor) const {
  const detail::TensorBody& view = ValueAccess::tensor(tensor);
  const auto found = copies_.find({view.buffer.data(), view.buffer.size()});
  if (found == copies_.end()) return std::nullopt;
  found->second.storage()->mark_stable();
  return with_memory(view, found->second);
}

void bind_snapshot(nb::module_& module) {
  const auto start = [](Converted* self, nb::handle unshared) {
    rpc::Answer* answer = ServedCall::on_this_thread();
    const bool is_wanted = answer != nullptr && answer->wants_result();
    new (self) Converted{is_wanted ? Snapshot(answer->link(), unshared, false) : Snapshot(), nb::none()};
  };
  Converted::type =
      nb::class_<Converted>(module, "Converted").def("__init__", start).def_rw("result", &Converted::result);
}

}  // namespace tensorcall::python
