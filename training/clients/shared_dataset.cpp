#include <algorithm>
#include <filesystem>
#include <fstream>

#include <fmt/core.h>

#include <tensorcall/training/clients.h>

#include "training/layout.h"

namespace tensorcall::training {
namespace {

using NamedTensors = decltype(TensorDict::tensors);
// A tensor's name, dtype and shape.
using Described = std::tuple<std::string, int, std::vector<std::int64_t>>;
// The tensors end to end, their forms, their metadata, and why there are none.
using Offer = std::tuple<Tensor, std::vector<Described>, Value, std::optional<std::string>>;

// Shared memory reaches the ranks that have this kernel and this network namespace.
std::string machine_name() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return boot + std::filesystem::read_symlink("/proc/self/ns/net").native();
}

std::size_t padded(std::size_t size) noexcept {
  return (size + Buffer::kAlignment - 1) / Buffer::kAlignment * Buffer::kAlignment;
}

// All go into one allocation, since each costs a descriptor. Each original is freed once it is copied.
Offer offer_of(ProcessGroupAgent& agent, TensorDict dataset) {
  std::size_t size = 0;
  for (const auto& [name, tensor] : dataset.tensors) size += padded(tensor.nbytes());
  const Tensor all = agent.allocate({size}, DType::uint8);
  std::vector<Described> forms;
  std::byte* place = all.buffer().data();
  for (auto& [name, tensor] : dataset.tensors) {
    std::ranges::copy(dense_on_host(tensor, "a data set").buffer().bytes(), place);
    place += padded(tensor.nbytes());
    forms.emplace_back(name, static_cast<int>(tensor.dtype()),
                       std::vector(tensor.shape().begin(), tensor.shape().end()));
    tensor = {};
  }
  return {share(all), std::move(forms), std::move(dataset.metadata), std::nullopt};
}

NamedTensors tensors_in(const Buffer& shared, const std::vector<Described>& forms) {
  const Buffer all = shared.size() != 0 ? shared.storage()->privately(shared) : shared;
  NamedTensors tensors;
  std::size_t offset = 0;
  for (const auto& [name, dtype, shape] : forms) {
    const std::size_t size = detail::byte_size(shape, static_cast<DType>(dtype));
    tensors.emplace_back(name, Tensor(all.slice(offset, size), static_cast<DType>(dtype), shape));
    offset += padded(size);
  }
  return tensors;
}

}  // namespace

TensorDict share_dataset(ProcessGroupAgent& agent, const std::function<TensorDict()>& load,
                         const std::vector<int>& ranks, Duration timeout) {
  const Caller caller = agent.with_options({.timeout = timeout});
  const std::string machine = machine_name();
  std::vector<int> neighbours;
  for (const auto& [rank, theirs] : caller.all_gather(std::pair(agent.rank(), machine), ranks)) {
    if (theirs == machine) neighbours.push_back(rank);
  }
  const int loader = neighbours.front();

  Offer own(Tensor(), {}, Value(), std::nullopt);
  std::exception_ptr failure;
  try {
    if (agent.rank() == loader) own = offer_of(agent, load());
  } catch (const std::exception& error) {
    std::get<std::optional<std::string>>(own) = error.what();
    failure = std::current_exception();
  }
  auto [all, forms, metadata, why_not] = caller.broadcast(own, loader, neighbours);
  if (failure) std::rethrow_exception(failure);
  if (why_not) throw Error(fmt::format("rank {} could not load the data set: {}", loader, *why_not));
  return {tensors_in(all.buffer(), forms), std::move(metadata)};
}

}  // namespace tensorcall::training
