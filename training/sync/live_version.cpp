#include "training/sync/live_version.h"

#include <set>

namespace tensorcall::training {

LiveVersion::LiveVersion(Service service, Stamp stamp, TensorDict model, std::function<bool()> is_unchanged)
    : service_(std::move(service)),
      stamp_(stamp),
      is_unchanged_(std::move(is_unchanged)),
      described_{0, layout_of(model), model.metadata},
      model_(std::move(model)) {
  require_distinct_names(described_.layout);
  std::set<int> seen{kOnHost};
  for (const auto& [name, tensor] : model_->tensors) {
    // Handlers read the tensors on other streams.
    if (seen.insert(device_number(tensor)).second)
      model_->accelerator->synchronize(described_.devices.size());
    described_.devices.push_back(device_number(tensor));
  }
}

std::optional<LiveLayout> LiveVersion::add_reader(int rank) {
  LiveLayout described = described_;
  const std::lock_guard lock(mutex_);
  if (is_sealed_) return std::nullopt;
  described.reader = ++last_reader_;
  readers_[described.reader].rank = rank;
  return described;
}

void LiveVersion::remove_reader(std::uint64_t reader) {
  std::unique_lock lock(mutex_);
  const auto windows = readers_.extract(reader);
  lock.unlock();
}

void LiveVersion::remove_readers_on(int rank) {
  std::vector<std::uint64_t> gone;
  std::unique_lock lock(mutex_);
  for (const auto& [number, reader] : readers_) {
    if (reader.rank == rank) gone.push_back(number);
  }
  lock.unlock();
  for (const std::uint64_t reader : gone) remove_reader(reader);
}

std::optional<Tensor> LiveVersion::fill(std::uint64_t reader, std::size_t slot, std::size_t capacity,
                                        const std::vector<Piece>& pieces) try {
  Window contents;
  for (const auto& [tensor, box] : pieces) {
    const Layout& layout = described_.layout;
    if (tensor >= layout.size() || !box.lies_within(layout[tensor].shape) ||
        described_.devices[tensor] != described_.devices[pieces[0].tensor])
      throw SerializationError("a receiver asked for a tensor that the model lacks");
    contents.add(tensor, box, layout[tensor].dtype);
  }
  if (pieces.empty() || slot >= kWindows || contents.size() > capacity || capacity > kLargestWindow)
    throw SerializationError("a receiver asked for what fits no window");

  const std::shared_lock reading(reading_);
  if (!model_) return std::nullopt;
  const std::optional<Tensor> window = window_of(reader, slot, capacity, contents.device_for(*model_));
  if (!window) return std::nullopt;
  const Tensor used(window->buffer().slice(0, contents.size()), DType::uint8, {contents.size()});
  contents.pack(*model_, used);
  require_unchanged();
  return share(used);
} catch (const DeviceError&) {
  return std::nullopt;
}

// A reader asks for a slot again only when it has finished with what that held.
std::optional<Tensor> LiveVersion::window_of(std::uint64_t reader, std::size_t slot, std::size_t capacity,
                                             Device device) {
  std::unique_lock lock(mutex_);
  if (!readers_.contains(reader)) return std::nullopt;
  std::optional<Tensor> window = std::exchange(readers_[reader].windows.at(slot), std::nullopt);
  lock.unlock();
  if (window && (window->device() != device || window->nbytes() < capacity)) window.reset();
  if (!window) window = service_.agent().allocate({capacity}, DType::uint8, device);
  lock.lock();
  if (readers_.contains(reader)) readers_[reader].windows.at(slot) = window;
  return window;
}

Value LiveVersion::copy_to(SnapshotBuilder& builder) const {
  require_unchanged();
  builder.add(*model_);
  require_unchanged();
  return described_.metadata;
}

void LiveVersion::require_unchanged() const {
  if (is_unchanged_ && !is_unchanged_())
    misuse("the publisher has changed {} while version {} was live: change it only after that has ended",
           service_.title(), stamp_.number);
}

bool LiveVersion::seal_if_unread() {
  const std::lock_guard lock(mutex_);
  return is_sealed_ = readers_.empty();
}

void LiveVersion::close() {
  std::unique_lock lock(mutex_);
  is_sealed_ = true;
  const auto windows = std::exchange(readers_, {});
  lock.unlock();
  const std::lock_guard reading(reading_);
  model_.reset();
}

}  // namespace tensorcall::training
