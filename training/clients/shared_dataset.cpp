#include <algorithm>
#include <filesystem>
#include <fstream>

#include <fmt/core.h>

#include <tensorcall/training/clients.h>

#include "training/layout.h"

namespace tensorcall::training {
namespace {

using NamedTensors = decltype(TensorDict::tensors);
// The tensors, their metadata, and why there are none.
using Offer = std::tuple<NamedTensors, Value, std::optional<std::string>>;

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
void move_to_shared_memory(ProcessGroupAgent& agent, NamedTensors& tensors) {
  std::size_t size = 0;
  for (const auto& [name, tensor] : tensors) size += padded(tensor.nbytes());
  const Buffer memory = agent.allocate({size}, DType::uint8).buffer();
  std::size_t offset = 0;
  for (auto& [name, tensor] : tensors) {
    const Buffer place = memory.slice(offset, tensor.nbytes());
    std::ranges::copy(dense_on_host(tensor, "a data set").buffer().bytes(), place.data());
    offset += padded(place.size());
    tensor = share(Tensor(place, tensor.dtype(), tensor.shape()));
  }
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

  TensorDict own;
  std::optional<std::string> reason;
  std::exception_ptr failure;
  try {
    if (agent.rank() == loader) {
      own = load();
      move_to_shared_memory(agent, own.tensors);
    }
  } catch (const std::exception& error) {
    own = {};
    reason = error.what();
    failure = std::current_exception();
  }
  auto [tensors, metadata, why_not] =
      caller.broadcast(Offer(std::move(own.tensors), own.metadata, reason), loader, neighbours);
  if (failure) std::rethrow_exception(failure);
  if (why_not) throw Error(fmt::format("rank {} could not load the data set: {}", loader, *why_not));
  return {std::move(tensors), std::move(metadata)};
}

}  // namespace tensorcall::training
