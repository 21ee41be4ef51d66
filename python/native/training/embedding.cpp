#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <tensorcall/training/embedding.h>

#include "python/native/agent.h"
#include "python/native/errors.h"
#include "python/native/files.h"
#include "python/native/training/bindings.h"

namespace tensorcall::python {
namespace {

using namespace nb::literals;
using training::EmbeddingTable;

void make_table(EmbeddingTable* place, const Agent& agent, nb::handle given_name, std::int64_t rows,
                std::int64_t dim, std::vector<int> servers, std::vector<int> trainers, int optimizer,
                std::optional<double> lr, std::optional<double> eps, double beta1, double beta2,
                bool synchronous, bool average, bool shrinks, double init_std, std::uint64_t seed) {
  using enum training::TableOptions::OnLoss;
  const std::string name(to_name(given_name, "the table's name"));
  const training::TableOptions options{
      rows,
      dim,
      std::move(servers),
      std::move(trainers),
      {static_cast<training::Optimizer::Kind>(optimizer), lr, eps, beta1, beta2},
      synchronous,
      average,
      shrinks ? shrink : fail,
      init_std,
      seed};
  const Unlocked unlocked;
  new (place) EmbeddingTable(agent.in_cpp(), name, options);
}

nb::object pull_rows(EmbeddingTable& table, nb::handle ids, nb::handle kind) {
  const Tensor wanted = to_tensor(ids, "ids");
  Tensor rows;
  interruptibly([&] { rows = table.pull(wanted); });
  return to_python(Value(std::move(rows)), {.kind = tensor_kind(kind)});
}

int push_rows(EmbeddingTable& table, nb::handle ids, nb::handle gradients, std::optional<double> lr) {
  const Tensor wanted = to_tensor(ids, "ids");
  const Tensor values = to_tensor(gradients, "gradients");
  int trainers = 0;
  interruptibly([&] { trainers = table.push(wanted, values, lr); });
  return trainers;
}

void assign_rows(EmbeddingTable& table, nb::handle ids, nb::handle rows) {
  const Tensor wanted = to_tensor(ids, "ids");
  const Tensor values = to_tensor(rows, "rows");
  interruptibly([&] { table.assign(wanted, values); });
}

nb::object table_state(EmbeddingTable& table, int which) {
  training::TensorDict state;
  interruptibly([&] { state = table.state(static_cast<training::TableState>(which)); });
  return to_python(std::move(state), {.kind = detail::kTorch});
}

void load_table_state(EmbeddingTable& table, int which, nb::handle parts) {
  const training::TensorDict state = to_tensor_dict(parts);
  interruptibly([&] { table.load_state(static_cast<training::TableState>(which), state); });
}

template <auto kMethod>
void with_folder(EmbeddingTable& table, const std::filesystem::path& folder) {
  on_files([&] { (table.*kMethod)(folder); });
}

}  // namespace

void bind_embedding(nb::module_& module) {
  nb::class_<EmbeddingTable>(module, "EmbeddingTable")
      .def("__init__", &make_table, "agent"_a, "name"_a, "rows"_a, "dim"_a, "servers"_a, "trainers"_a,
           "optimizer"_a, "lr"_a.none(), "eps"_a.none(), "beta1"_a, "beta2"_a, "synchronous"_a, "average"_a,
           "shrinks"_a, "init_std"_a, "seed"_a, nb::keep_alive<1, 2>())
      .def("pull", &pull_rows)
      .def("push", &push_rows, "ids"_a, "gradients"_a, "lr"_a.none())
      .def("leave", [](EmbeddingTable& table) { interruptibly([&] { table.leave(); }); })
      .def("assign", &assign_rows)
      .def("state", &table_state)
      .def("load_state", &load_table_state)
      .def("reset", [](EmbeddingTable& table) { interruptibly([&] { table.reset(); }); })
      .def("trainers", &EmbeddingTable::trainers)
      .def("save", &with_folder<&EmbeddingTable::save>)
      .def("load", &with_folder<&EmbeddingTable::load>);
}

}  // namespace tensorcall::python
