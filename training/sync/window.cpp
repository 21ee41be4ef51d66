#include "training/sync/window.h"

#include <tensorcall/error.h>

namespace tensorcall::training {
namespace {

// A GPU's widest loads need this much.
std::size_t aligned_for_copies(std::size_t offset) noexcept {
  constexpr std::size_t kAlignment = 64;
  return (offset + kAlignment - 1) / kAlignment * kAlignment;
}

}  // namespace

void Window::add(std::size_t tensor, const Box& box, DType dtype) {
  batch_.runs.push_back({tensor, box.start, box.extent, aligned_for_copies(batch_.size)});
  batch_.size = size_with(box, dtype);
}

std::size_t Window::size_with(const Box& box, DType dtype) const noexcept {
  return aligned_for_copies(batch_.size) + box.numel() * element_size(dtype);
}

Device Window::device_for(const TensorDict& model) const {
  return is_on_host(model) ? Device::cpu() : model.accelerator->buffer_device(batch_.runs[0].tensor);
}

void Window::pack(const TensorDict& model, const Tensor& buffer) {
  locate(batch_.runs, model);
  if (!is_on_host(model)) return model.accelerator->pack(batch_, buffer);
  for (const auto& run : batch_.runs)
    gather(model.tensors[run.tensor].second, {run.start, run.extent}, buffer.buffer().data() + run.at);
}

void Window::unpack(const Tensor& buffer, const TensorDict& model) {
  if (buffer.nbytes() != size() || !buffer.is_contiguous() ||
      (is_on_host(model) && !buffer.device().is_cpu()))
    throw SerializationError("a window of the model arrived malformed");
  locate(batch_.runs, model);
  if (!is_on_host(model)) return model.accelerator->unpack(batch_, buffer);
  for (const auto& run : batch_.runs)
    scatter(buffer.buffer().data() + run.at, model.tensors[run.tensor].second, {run.start, run.extent});
}

bool Window::is_on_host(const TensorDict& model) const noexcept {
  return model.tensors[batch_.runs[0].tensor].second.device().is_cpu();
}

}  // namespace tensorcall::training
