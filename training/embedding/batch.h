// The ids of one pull or push, and the buffers that go with them. One thread at a time.
#pragma once

#include <string>
#include <vector>

#include "training/embedding/row_index.h"

namespace tensorcall::training {

class Batch {
 public:
  // A push mostly has the ids of the pull before it, and then finds their index ready. Throws UsageError.
  void set(const Tensor& ids, const TableSpec& spec, const std::string& title);

  // Views of one server's share.
  Tensor rows_of(std::size_t server) const {
    return Tensor::view(index.rows().data() + index.begin_of(server), {index.count_of(server)});
  }
  Tensor values_of(std::size_t server, std::int64_t dim) const {
    return Tensor::view(values.data() + index.begin_of(server) * dim, {index.count_of(server), dim});
  }

  RowIndex index;
  // A row for each of the index's.
  std::vector<float> values;

 private:
  std::vector<std::int64_t> ids_;
  bool is_indexed_ = false;
};

}  // namespace tensorcall::training
