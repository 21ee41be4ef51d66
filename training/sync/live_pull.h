// Copies a live version from its publishers' own tensors, a window at a time. One thread at a time.
#pragma once

#include <functional>
#include <vector>

#include "training/sync/plan.h"
#include "training/sync/window.h"

namespace tensorcall::training {

// Calls `before_write` before each write to the model. Returns false if the rest, or all of it, has to come
// from the publishers' copies, as when the version stops being live meanwhile.
bool pull_live(const std::vector<Source>& sources, const Plan& plan, const TensorDict& model,
               const Limits& limits, const std::function<void()>& before_write);

}  // namespace tensorcall::training
