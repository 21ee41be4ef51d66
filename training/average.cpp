#include <mutex>

#include <tensorcall/training/average.h>

#include "training/mean.h"
#include "training/service.h"

namespace tensorcall::training {

struct [[gnu::visibility("hidden")]] Average::State {
  explicit State(Integers rule) noexcept : integers(rule) {}

  void begin(const TensorDict& first) {
    Layout forms = layout_of(first);
    std::vector<Mean> fresh;
    for (std::size_t i = 0; i != forms.size(); ++i) {
      // Equal arrays of one client, such as a list of the same zeros, need not be equal for the next.
      forms[i].tied_to.reset();
      fresh.emplace_back(forms[i], i, integers);
    }
    layout = std::move(forms);
    means = std::move(fresh);
    metadata = first.metadata;
  }

  const Integers integers;
  std::mutex mutex;
  std::optional<Layout> layout;
  std::vector<Mean> means;
  Value metadata;
  double weight = 0;
};

Average::Average(Integers integers) : state_(std::make_unique<State>(integers)) {}
Average::Average(Average&&) noexcept = default;
Average& Average::operator=(Average&&) noexcept = default;
Average::~Average() = default;

void Average::add(const TensorDict& model, double weight) {
  require_weight(weight);
  const std::lock_guard lock(state_->mutex);
  if (!state_->layout) state_->begin(model);
  require_layout(model, *state_->layout, "the first model");
  if (weight == 0) return;
  for (std::size_t i = 0; i != model.tensors.size(); ++i) {
    const Tensor dense = dense_on_host(model.tensors[i].second, "a model");
    state_->means[i].add(static_cast<const std::byte*>(dense.data()), dense.dtype(), weight);
  }
  state_->weight += weight;
}

TensorDict Average::result() const {
  const std::lock_guard lock(state_->mutex);
  if (state_->weight == 0) misuse("there is no average, since nothing with a weight above 0 has been added");
  return make_tensors(*state_->layout, state_->metadata,
                      [&](std::size_t index, std::byte* out) { state_->means[index].write(out); });
}

}  // namespace tensorcall::training
