// The parts of a model's tensors that one step of an Accelerator takes, as tensorcall.training._accelerator
// sees them. Needs the GIL.
#pragma once

#include <cstdint>
#include <vector>

#include <tensorcall/detail/accelerator.h>

#include "python/native/gil.h"

namespace tensorcall::python {

class Runs {
 public:
  explicit Runs(std::vector<detail::Accelerator::Run> runs) noexcept : runs_(std::move(runs)) {}

  std::size_t size() const noexcept { return runs_.size(); }
  // The tensor's index, the start and extent of its part, and the byte of the window at which that lies.
  nb::tuple at(std::size_t index) const;
  // The indices from the first of their tensors to the last.
  nb::slice tensors() const;

  // Queues their copies to or from a window on their own GPU, on the current stream. Returns false, and does
  // nothing, unless each lies in one piece. The tensors must be where they were when the model was read.
  bool copy(int gpu, std::uintptr_t window, bool to_window) const;

 private:
  std::vector<detail::Accelerator::Run> runs_;
};

}  // namespace tensorcall::python
