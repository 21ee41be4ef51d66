#include "python/native/serve/snapshot.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <set>
#include <unordered_map>
#include <vector>

#include <tensorcall/convert.h>
#include <tensorcall/detail/value_access.h>

#include "python/native/convert/cupy.h"
#include "python/native/convert/numpy.h"
#include "python/native/convert/torch.h"
#include "python/native/memory/allocations.h"
#include "python/native/memory/streams.h"
#include "python/native/serve/exposure.h"
#include "python/native/serve/served_call.h"
#include "rpc/engine.h"

namespace tensorcall::python {
// How much of what an instance refers to a message holds, and copies.
enum class Contents : std::uint8_t { none, some, all };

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

Contents contents_sent(PyTypeObject* type) {
  if (!PyType_IS_GC(type)) return Contents::none;
  if (PyType_FastSubclass(type,
                          Py_TPFLAGS_LIST_SUBCLASS | Py_TPFLAGS_TUPLE_SUBCLASS | Py_TPFLAGS_DICT_SUBCLASS))
    return Contents::all;
  const nb::module_ values = nb::module_::import_("tensorcall._values");
  if (values.attr("Borrowed").is(type) || values.attr("Shared").is(type) ||
      PyType_IsSubtype(type, &PyType_Type))
    return Contents::none;
  if (nb::hasattr(type, "_reduce_in_call")) return Contents::none;  // An RRef of the drop-in's.
  if (may_leave_out(type, "__reduce_ex__") || may_leave_out(type, "__reduce__") ||
      may_leave_out(type, "__getstate__"))
    return Contents::some;
  PyTypeObject* base = type;
  while ((base->tp_flags & Py_TPFLAGS_HEAPTYPE) != 0) base = base->tp_base;
  // Functions and modules travel by name, and have no such method of their own.
  const bool is_pickled = base == &PyBaseObject_Type ||
                          !nb::getattr(base, "__reduce__").is(nb::getattr(&PyBaseObject_Type, "__reduce__"));
  return is_pickled ? Contents::all : Contents::none;
}

// The conversion to a Tensor resolves a conjugate view.
Value compacted(const Value& view) {
  const Tensor copy = view.as<Tensor>().clone();
  copy.buffer().storage()->mark_stable();
  return ValueAccess::make(Value::Kind::tensor,
                           detail::make_ref<const detail::TensorBody>(
                               Buffer(copy.buffer()), copy.dtype(), copy.shape(), copy.strides(),
                               ValueAccess::tensor(view).traits & ~detail::kConjugate));
}

}  // namespace

// Finds the tensors that a message may hold, and that other threads can reach.
class Snapshot::Search {
 public:
  explicit Search(Snapshot& snapshot) noexcept : snapshot_(snapshot) {}

  // The doubtful come last, so that an object which is reached in both ways counts as certain.
  void run(nb::handle root, bool is_shared) {
    certain_.push_back({nb::borrow(root), is_shared});
    visit_all(certain_);
    is_in_doubt_ = true;
    visit_all(doubtful_);
  }

 private:
  struct Reached {
    nb::object object;
    bool is_shared;
  };

  void visit_all(std::vector<Reached>& unvisited) {
    while (!unvisited.empty()) {
      const Reached next = std::move(unvisited.back());
      unvisited.pop_back();
      if (next.is_shared && !seen_.try_emplace(next.object.ptr(), next.object).second) continue;
      if (const std::optional<Cupy::Array> array = cupy_.read(next.object)) {
        plan_copy(next.object, *array);
        continue;
      }
      visit_memory(next);
      visit_contents(next);
    }
  }

  void plan_copy(nb::handle object, const Cupy::Array& array) {
    const detail::TensorBody& body = ValueAccess::tensor(array.tensor);
    if (body.nbytes == 0) return;
    snapshot_.known_.insert(body.data);
    snapshot_.copies_[place_of(array.tensor)] = {.memory = body.buffer, .stream = array.stream};
    snapshot_.found_.try_emplace(object.ptr(), Found{.object = nb::borrow(object), .original = array.tensor});
  }

  void visit_memory(const Reached& reached) {
    const nb::handle object = reached.object;
    const Torch* torch = Torch::if_imported();
    const bool is_torch = torch != nullptr && torch->is_tensor(object);
    std::optional<Value> tensor = is_torch ? torch->try_to_read(object) : read_array(object);
    const void* address = nullptr;
    if (tensor) {
      const detail::TensorBody& body = ValueAccess::tensor(*tensor);
      snapshot_.known_.insert(address = body.data);
      if (!reached.is_shared && body.nbytes >= kWorthAsking &&
          (is_torch ? torch->has_memory_to_itself(object, body) : has_memory_to_itself(object)))
        return;
      if (!is_in_doubt_ && body.nbytes != 0) plan_copy(*tensor);
      if (!snapshot_.copies_.contains(place_of(*tensor))) tensor.reset();
    } else if (nb::object items = is_torch ? torch->parts_of_sparse(object) : objects_in_array(object)) {
      (is_in_doubt_ ? doubtful_ : certain_).push_back({std::move(items), true});
    }
    const auto signs = tensor ? WriteWatch::Signs::sample_and_counter : WriteWatch::Signs::all;
    if (std::optional<WriteWatch> watch = WriteWatch::of(object, signs))
      snapshot_.found_.try_emplace(object.ptr(),
                                   Found{nb::borrow(object), std::move(watch), tensor.value_or(Value()),
                                         is_in_doubt_ ? address : nullptr});
  }

  // The memory of a view with wide gaps would cost many times its elements, so that is made compact here.
  void plan_copy(Value& tensor) {
    if (const detail::TensorBody& view = ValueAccess::tensor(tensor); view.buffer.size() > 2 * view.nbytes) {
      if (!view.buffer.device().is_cpu()) return;
      tensor = compacted(tensor);
      snapshot_.known_.insert(ValueAccess::tensor(tensor).data);
    }
    snapshot_.copies_[place_of(tensor)].memory = ValueAccess::tensor(tensor).buffer;
  }

  void visit_contents(const Reached& reached) {
    PyTypeObject* type = Py_TYPE(reached.object.ptr());
    const auto [known, is_new] = contents_.try_emplace(type);
    if (is_new) known->second = contents_sent(type);
    if (known->second == Contents::none) return;
    struct Visit {
      std::vector<Reached>& unvisited;
      bool is_shared;
    } visit{is_in_doubt_ || known->second == Contents::some ? doubtful_ : certain_, reached.is_shared};
    const auto on_reference = [](PyObject* object, void* context) {
      if (PyUnicode_CheckExact(object) || PyLong_CheckExact(object) || PyFloat_CheckExact(object)) return 0;
      const auto& [unvisited, is_in_shared] = *static_cast<Visit*>(context);
      const bool is_shared = is_in_shared || Py_REFCNT(object) != 1;
      unvisited.push_back({nb::borrow(object), is_shared});
      return 0;
    };
    type->tp_traverse(reached.object.ptr(), on_reference, &visit);
  }

  Snapshot& snapshot_;
  const Torch::Plainly plainly_;
  const Cupy cupy_;
  std::vector<Reached> certain_, doubtful_;
  bool is_in_doubt_ = false;
  std::unordered_map<PyObject*, nb::object> seen_;
  std::unordered_map<PyTypeObject*, Contents> contents_;
};

Snapshot::Snapshot(rpc::Link& link, nb::handle root, bool is_shared) {
  Search(*this).run(root, is_shared);
  std::set<std::optional<void*>> streams;
  for (const auto& [place, copy] : copies_) streams.insert(copy.stream);
  for (const std::optional<void*> stream : streams) take_copies(link, stream);
}

void Snapshot::take_copies(rpc::Link& link, std::optional<void*> stream) {
  Frame frame;
  for (const auto& [place, copy] : copies_) {
    if (copy.stream == stream) frame.parts.push_back({copy.memory});
  }
  const ForeignStream current(stream);
  link.engine().stage(frame, core::Staging::for_reuse);
  link.engine().capturer().capture_for(link.send_allocator(), frame, {});
  const Frame::Part* part = frame.parts.begin();
  for (auto& [place, copy] : copies_) {
    if (copy.stream == stream) copy.memory = part++->buffer;
  }
}

Snapshot::Place Snapshot::place_of(const Value& tensor) noexcept {
  const Buffer& memory = ValueAccess::tensor(tensor).buffer;
  return {memory.data(), memory.size()};
}

std::optional<Value> Snapshot::of(nb::handle object) {
  const auto found = found_.find(object.ptr());
  return found == found_.end() || found->second.original.is_none() ? std::nullopt
                                                                   : of(found->second.original);
}

std::optional<Value> Snapshot::of(const Value& tensor) {
  sent_.insert(ValueAccess::tensor(tensor).data);
  const auto found = copies_.find(place_of(tensor));
  if (found == copies_.end()) return std::nullopt;
  Copy& copy = found->second;
  copy.is_sent = true;
  copy.memory.storage()->mark_stable();
  return with_memory(ValueAccess::tensor(tensor), copy.memory);
}

void Snapshot::require_unwritten() const {
  if (found_.empty()) return;
  const Torch::Plainly plainly;
  // A tensor that the result did not have may have been made of any that it did.
  const bool has_derived =
      std::ranges::any_of(sent_, [&](const void* each) { return !known_.contains(each); });
  for (const auto& [object, found] : found_) {
    if (found.doubtful_at != nullptr && !has_derived && !sent_.contains(found.doubtful_at)) continue;
    if (found.watch && (found.original.is_none() || !copies_.at(place_of(found.original)).is_sent))
      found.watch->require_unwritten();
  }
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
