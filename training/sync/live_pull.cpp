#include "training/sync/live_pull.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace tensorcall::training {
namespace {

// One window's worth: what a source is asked for, and where that belongs.
struct Load {
  std::size_t source = 0;
  std::size_t capacity = 0;
  std::vector<Piece> pieces;
  Window places;
};

// Each window costs a round trip, which only a large one hides on a GPU. On the host it should fit the cache.
std::size_t window_capacity(std::size_t bytes, int device) noexcept {
  return std::clamp<std::size_t>(bytes / 8, 1 << 20, device == kOnHost ? 4 << 20 : kLargestWindow);
}

// Nothing if a tensor on the host would have to take a device's window.
std::optional<std::vector<Load>> cut_into_loads(const std::vector<Source>& sources,
                                                std::span<const Plan::Share> shares, const TensorDict& model,
                                                std::size_t largest) {
  std::vector<std::size_t> bytes(sources.size());
  for (const Plan::Share& share : shares)
    bytes[share.source] += share.piece.box.numel() * element_size(model.tensors[share.target].second.dtype());

  std::vector<Load> loads;
  // By source, and by the devices there and here: the load that is being filled.
  std::map<std::tuple<std::size_t, int, int>, std::size_t> open;
  for (const auto& [target, source, piece, shift] : shares) {
    const Tensor& tensor = model.tensors[target].second;
    const int there = sources[source].live_device(piece.tensor);
    if (there != kOnHost && device_number(tensor) == kOnHost) return std::nullopt;
    const std::size_t capacity = std::min(window_capacity(bytes[source], there), largest);
    const Form part{"", tensor.dtype(), piece.box.extent};
    const Chunks chunks(part, capacity);
    for (std::size_t chunk = 0; chunk != chunks.size(); ++chunk) {
      const Box box = chunks[chunk].placed_at(piece.box.start);
      const auto [current, is_first] = open.try_emplace({source, there, device_number(tensor)});
      if (is_first || loads[current->second].places.size_with(box, part.dtype) > capacity) {
        current->second = loads.size();
        loads.push_back({source, capacity});
      }
      Load& load = loads[current->second];
      load.pieces.push_back({piece.tensor, box});
      load.places.add(target, box.placed_at(shift), part.dtype);
    }
  }
  return loads;
}

}  // namespace

bool pull_live(const std::vector<Source>& sources, const Plan& plan, const TensorDict& model,
               const Limits& limits, const std::function<void()>& before_write) {
  // Half of a message leaves room for what describes the window. The floor holds an element of any dtype.
  const std::size_t largest = std::max<std::size_t>(limits.max_message_bytes / 2, 64);
  const std::optional<std::vector<Plan::Share>> shares = plan.shares_to_copy();
  std::optional<std::vector<Load>> loads =
      shares ? cut_into_loads(sources, *shares, model, largest) : std::nullopt;
  if (!loads) return false;

  std::array<Future<std::optional<Tensor>>, kWindows> windows;
  const auto ask_for = [&](std::size_t index) {
    if (index >= loads->size()) return;
    const Load& load = (*loads)[index];
    windows.at(index % kWindows) =
        sources[load.source].start_to_fill(index % kWindows, load.capacity, load.pieces);
  };
  for (std::size_t index = 0; index != kWindows; ++index) ask_for(index);
  for (std::size_t index = 0; index != loads->size(); ++index) {
    std::optional<Tensor> window;
    try {
      window = Service::finish(std::move(windows.at(index % kWindows)));
    } catch (const DeviceError&) {
      // This GPU has no room to map or receive it.
    }
    if (!window) return false;
    before_write();
    (*loads)[index].places.unpack(*window, model);
    ask_for(index + kWindows);
  }
  return true;
}

}  // namespace tensorcall::training
