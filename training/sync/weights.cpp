#include "training/sync/weights.h"

#include <algorithm>
#include <cstring>

#include <tensorcall/detail/copy.h>

#include "training/sync/parallel.h"

namespace tensorcall::training {
namespace {

using Flips = detail::Accelerator::Flips;

std::size_t in_stripes(std::size_t size) noexcept { return (size + kStripe - 1) / kStripe * kStripe; }

// Makes the run longer if the box follows it in row-major order.
bool extend(detail::Accelerator::Run& run, const Box& box) {
  std::size_t axis = 0;
  while (axis != box.start.size() && run.start[axis] == box.start[axis] && run.extent[axis] == 1 &&
         box.extent[axis] == 1) {
    ++axis;
  }
  if (axis == box.start.size()) return false;
  Box next{run.start, run.extent};
  next.start[axis] += run.extent[axis];
  next.extent[axis] = box.extent[axis];
  if (next != box) return false;
  run.extent[axis] += box.extent[axis];
  return true;
}

void apply(const EncodedBlock& data, DType dtype, std::span<std::byte> block) {
  if (data.encoding == Encoding::sparse) return apply_sparse(data.bytes, block);
  if (is_lossy(data.encoding)) throw SerializationError("a published tensor arrived rounded");
  const Form form{"", dtype, {block.size() / element_size(dtype)}};
  const Bytes elements = decode(form, Bytes::view(block), data);
  std::memcpy(block.data(), elements.data(), block.size());
}

// A delta of several versions may name a byte twice, and a device would then write only one of the two.
Flips flips_of(const Bytes& delta, std::size_t block_size, std::size_t origin) {
  std::vector<std::pair<std::int64_t, std::uint8_t>> listed;
  listed.reserve(delta.size() / 2);
  for_each_flip(delta, block_size, [&](std::size_t at, std::uint8_t bits) {
    if (bits != 0) listed.emplace_back(origin + at, bits);
  });
  if (!std::ranges::is_sorted(listed)) std::ranges::sort(listed);
  Flips flips;
  for (const auto& [position, bits] : listed) {
    if (flips.positions.empty() || flips.positions.back() != position) {
      flips.positions.push_back(position);
      flips.bits.push_back(0);
    }
    flips.bits.back() ^= bits;
  }
  return flips;
}

Flips joined(std::span<const Flips> parts) {
  Flips all;
  for (const auto& [positions, bits] : parts) {
    all.positions.insert(all.positions.end(), positions.begin(), positions.end());
    all.bits.insert(all.bits.end(), bits.begin(), bits.end());
  }
  return all;
}

}  // namespace

Weights::Weights(const TensorDict& model) : model_(model) {
  std::size_t on_host = 0;
  std::size_t on_devices = 0;
  for (const auto& [name, tensor] : model.tensors)
    (tensor.device().is_cpu() ? on_host : on_devices) += tensor.nbytes();
  // The operations of a digest take five times their window on the device.
  window_size_ = std::clamp<std::size_t>(on_devices / 32, 2 << 20, 64 << 20);
  is_larger_than_cache_ = on_host >= detail::kLargerThanCache;
}

bool Weights::is_computed_on(const Place& place) {
  const Device device = tensor(place).device();
  if (device.is_cpu()) return false;
  if (device != asked_) computes_ = model_.accelerator->computes(place.tensor);
  asked_ = device;
  return computes_;
}

void Weights::share_out(Places places, const std::function<void(Weights&, std::size_t, std::size_t)>& work) {
  std::size_t bytes = 0;
  for (const Place* place : places) bytes += size_of(*place);
  in_parallel(places.size(), model_.accelerator ? 0 : bytes, [&](std::size_t first, std::size_t end) {
    Weights own = *this;
    work(own, first, end);
  });
}

template <class Work>
void Weights::share_out(const Batch& batch, Work work) {
  in_parallel(batch.offsets.size(), batch.merged.size, [&](std::size_t first, std::size_t end) {
    SparseEncoder encoder;
    for (std::size_t i = first; i != end; ++i) work(batch.first + i, batch.offsets[i], encoder);
  });
}

template <class OnHost, class OnDevice>
void Weights::in_batches(Places places, OnHost on_host, OnDevice on_device) {
  for (std::size_t next = 0; next != places.size();) {
    const Device device = tensor(*places[next]).device();
    if (device.is_cpu()) {
      on_host(next++);
      continue;
    }
    Batch batch{.first = next};
    auto& [runs, size] = batch.merged;
    for (std::size_t end = 0; next != places.size() && tensor(*places[next]).device() == device; ++next) {
      const Place& place = *places[next];
      if (size + size_of(place) > window_size_) break;
      if (runs.empty() || end != size || runs.back().tensor != place.tensor ||
          !extend(runs.back(), place.box))
        runs.push_back({place.tensor, place.box.start, place.box.extent, size});
      batch.offsets.push_back(size);
      end = size + size_of(place);
      size = in_stripes(end);
    }
    locate(runs, model_);
    on_device(batch);
  }
}

std::span<const std::byte> Weights::read_on_host(const Place& place) {
  if (const std::span run = run_of(tensor(place), place.box); !run.empty()) return run;
  scratch_.resize(Chunks::kMostBytes);
  gather(tensor(place), place.box, scratch_.data());
  return std::span(scratch_).first(size_of(place));
}

void Weights::read(Places places, const Visit& visit) {
  in_batches(
      places, [&](std::size_t index) { visit(index, read_on_host(*places[index])); },
      [&](const Batch& batch) {
        const std::span window = model_.accelerator->window(batch.merged.size);
        model_.accelerator->read(batch.merged);
        for (std::size_t index = batch.first; const std::size_t at : batch.offsets) {
          visit(index, window.subspan(at, size_of(*places[index])));
          ++index;
        }
      });
}

void Weights::scan(
    Places places,
    const std::function<void(std::size_t, std::span<const std::byte>, SparseEncoder&)>& visit) {
  share_out(places, [&](Weights& own, std::size_t first, std::size_t end) {
    const Places part = places.subspan(first, end - first);
    const auto on_device = [&](const Batch& batch) {
      const std::span window = model_.accelerator->window(batch.merged.size);
      model_.accelerator->read(batch.merged);
      share_out(batch, [&](std::size_t index, std::size_t at, SparseEncoder& encoder) {
        visit(first + index, window.subspan(at, size_of(*part[index])), encoder);
      });
    };
    own.in_batches(
        part, [&](std::size_t index) { visit(first + index, own.read_on_host(*part[index]), own.encoder_); },
        on_device);
  });
}

std::vector<Digest> Weights::digests(Places places) {
  std::vector<Digest> found(places.size());
  share_out(places, [&](Weights& own, std::size_t first, std::size_t end) {
    own.find_digests(places.subspan(first, end - first), found.data() + first);
  });
  return found;
}

void Weights::find_digests(Places places, Digest* found) {
  const auto on_device = [&](const Batch& batch) {
    const Places own = places.subspan(batch.first, batch.offsets.size());
    if (!is_computed_on(*own[0]))
      return read(own, [&](std::size_t i, std::span<const std::byte> bytes) {
        found[batch.first + i] = digest_of(bytes);
      });
    const std::vector<std::int64_t> sums = model_.accelerator->sum(batch.merged, digest_keys());
    for (std::size_t i = 0; i != own.size(); ++i)
      found[batch.first + i] = digest_of_sums(&sums.at(2 * (batch.offsets[i] / kStripe)), size_of(*own[i]));
  };
  in_batches(
      places, [&](std::size_t index) { found[index] = digest_of(read_on_host(*places[index])); }, on_device);
}

void Weights::write(std::vector<Write> writes) {
  // So that a few whole blocks do not make a device's deltas pass through the host.
  const auto whole = std::stable_partition(writes.begin(), writes.end(), [](const Write& write) {
    return write.data->encoding == Encoding::sparse;
  });
  for (const auto& alike : {std::span(writes.begin(), whole), std::span(whole, writes.end())}) {
    std::vector<const Place*> places;
    for (const Write& write : alike) places.push_back(write.place);
    share_out(places, [&](Weights& own, std::size_t first, std::size_t end) {
      const std::span part = alike.subspan(first, end - first);
      own.in_batches(
          Places(places).subspan(first, end - first),
          [&](std::size_t index) { own.write_on_host(part[index]); },
          [&](const Batch& batch) { own.write_on_device(batch, part); });
    });
  }
}

void Weights::write_on_host(const Write& write) {
  const Tensor& target = tensor(*write.place);
  const std::span run = run_of(target, write.place->box);
  if (is_larger_than_cache_ && write.data->encoding == Encoding::plain && !run.empty() &&
      write.data->bytes.size() == run.size())
    return detail::copy_around_cache(run.data(), write.data->bytes.data(), run.size());
  if (!run.empty()) return apply(*write.data, target.dtype(), run);
  const std::size_t size = read_on_host(*write.place).size();
  apply(*write.data, target.dtype(), std::span(scratch_).first(size));
  scatter(scratch_.data(), target, write.place->box);
}

void Weights::write_on_device(const Batch& batch, std::span<const Write> writes) {
  detail::Accelerator& device = *model_.accelerator;
  const Write& first = writes[batch.first];
  if (first.data->encoding == Encoding::sparse && is_computed_on(*first.place)) {
    std::vector<Flips> flips(batch.offsets.size());
    share_out(batch, [&](std::size_t index, std::size_t at, SparseEncoder& /*encoder*/) {
      flips[index - batch.first] = flips_of(writes[index].data->bytes, size_of(*writes[index].place), at);
    });
    return device.flip(batch.merged, joined(flips));
  }
  const std::span window = device.window(batch.merged.size);
  if (std::ranges::any_of(writes.subspan(batch.first, batch.offsets.size()),
                          [](const Write& write) { return write.data->encoding != Encoding::plain; })) {
    device.read(batch.merged);
  }
  share_out(batch, [&](std::size_t index, std::size_t at, SparseEncoder& /*encoder*/) {
    const Place& place = *writes[index].place;
    apply(*writes[index].data, tensor(place).dtype(), window.subspan(at, size_of(place)));
  });
  device.write(batch.merged);
}

void Weights::compare(Places places, const std::function<Buffer(std::size_t)>& before,
                      const std::function<void(std::size_t, Bytes)>& visit) {
  const auto on_device = [&](const Batch& batch) {
    const std::span window = model_.accelerator->window(batch.merged.size);
    share_out(batch, [&](std::size_t index, std::size_t at, SparseEncoder& /*encoder*/) {
      const Buffer old = before(index);
      std::memcpy(&window[at], old.data(), old.size());
      std::ranges::fill(window.subspan(at + old.size(), in_stripes(old.size()) - old.size()), std::byte{});
    });
    const std::optional<Flips> flips = model_.accelerator->compare(batch.merged, most_flips(window.size()));
    if (!flips) return;
    share_out(batch, [&](std::size_t index, std::size_t at, SparseEncoder& encoder) {
      const std::size_t size = size_of(*places[index]);
      const auto origin = static_cast<std::int64_t>(at);
      const auto first = std::ranges::lower_bound(flips->positions, origin);
      const std::span own(first, std::ranges::lower_bound(flips->positions, origin + std::int64_t(size)));
      if (own.size() <= most_flips(size))
        visit(index, encoder.encode(own, flips->bits.data() + (first - flips->positions.begin()), origin));
    });
  };
  in_batches(
      places, [](std::size_t /*index*/) {}, on_device);
}

}  // namespace tensorcall::training
