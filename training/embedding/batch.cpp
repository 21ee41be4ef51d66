#include "training/embedding/batch.h"

#include <algorithm>

#include "training/layout.h"
#include "training/service.h"

namespace tensorcall::training {

void Batch::set(const Tensor& ids, const TableSpec& spec, const std::string& title) {
  if (ids.dtype() != DType::int64 && ids.dtype() != DType::int32)
    misuse("ids must be int64 or int32, and not {}", to_string(ids.dtype()));
  if (ids.numel() > RowIndex::kMostIds) misuse("one call takes under 2^31 ids");
  const Tensor dense = dense_on_host(ids, "ids");
  const auto take = [&](const auto* first) {
    is_indexed_ =
        is_indexed_ && std::equal(first, first + dense.numel(), ids_.data(), ids_.data() + ids_.size());
    if (!is_indexed_) ids_.assign(first, first + dense.numel());
  };
  dense.dtype() == DType::int64 ? take(dense.data<std::int64_t>()) : take(dense.data<std::int32_t>());
  if (is_indexed_) return;

  const auto outside =
      std::ranges::find_if(ids_, [&](std::uint64_t id) { return std::cmp_greater_equal(id, spec.rows); });
  if (outside != ids_.end()) misuse("id {} is out of range: {} has {} rows", *outside, title, spec.rows);
  index.build(ids_, spec.server_count());
  is_indexed_ = true;
}

}  // namespace tensorcall::training
