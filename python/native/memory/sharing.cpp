#include "python/native/memory/sharing.h"

#include "core/memory/exportable.h"
#include "python/native/memory/allocations.h"

namespace tensorcall::python {
namespace {

// It holds the tensor's own buffer, and not the allocation within, which a gift must be alone with.
struct SharedBytes {
  Buffer memory;
};

Buffer unwrapped(const Buffer& memory) { return allocation_of(memory).value_or(memory); }

nb::object export_bytes(const SharedBytes& self, std::uintptr_t address) {
  const Buffer memory = unwrapped(self.memory);
  core::Exportable* storage = core::Exportable::of(memory);
  if (storage == nullptr || address != reinterpret_cast<std::uintptr_t>(memory.data())) return nb::none();
  const auto place = storage->export_place(memory);
  return place ? nb::object(nb::make_tuple(place->file, place->offset, place->is_writable)) : nb::none();
}

}  // namespace

void mark_if_shared(nb::handle tensor, const Buffer& memory) {
  const bool is_read_only = memory.storage()->is_read_only();
  if (is_read_only || core::Exportable::of(unwrapped(memory)) != nullptr)
    nb::module_::import_("tensorcall._sharing").attr("mark")(tensor, SharedBytes{memory}, is_read_only);
}

void bind_sharing(nb::module_& module) {
  nb::class_<SharedBytes>(module, "SharedBytes").def("export", &export_bytes);
}

}  // namespace tensorcall::python
