#include "serde/torch/symbols.h"

#include <tensorcall/convert.h>

#include "serde/pickle/builtins.h"
#include "serde/torch/names.h"

namespace tensorcall::serde {

using Name = Symbol::Name;

Symbol find_torch(std::string_view module, std::string_view name) noexcept {
  if (module == "torch._utils" && name == "_rebuild_tensor_v2") return {Name::rebuild_tensor_v2};
  if (module == "torch._utils" && name == "_rebuild_tensor_v3") return {Name::rebuild_tensor_v3};
  if (module == "torch.storage" && name == "UntypedStorage") return {Name::storage_class, DType::uint8};
  if (module != "torch") return find_builtin(module, name);
  for (const auto& [dtype, storage] : kStorageClasses) {
    if (name == storage) return {Name::storage_class, dtype};
  }
  const std::optional<DType> dtype = find_dtype(name);
  return dtype ? Symbol{Name::dtype, *dtype} : Symbol{};
}

// ("storage", class, key, location, element count)
StorageId read_storage_id(std::span<Slot> id) {
  if (id.size() != 5 || id[0].data().text() != "storage" || id[1].symbol.name != Name::storage_class) {
    refuse("the archive has a persistent id that is not a storage");
  }
  return {id[1].symbol.dtype, id[2].data().text(), id[3].data().text(), id[4].data().as<std::int64_t>()};
}

Shape dims_of(const Value& tuple) {
  const auto items = tuple.items();
  if (items.size() > kMaxRank) {
    refuse("the archive has a tensor of {} dimensions; the most is {}", items.size(), kMaxRank);
  }
  Shape dims;
  for (const Value& item : items) dims.push_back(item.as<std::int64_t>());
  return dims;
}

}  // namespace tensorcall::serde
