#include <mutex>
#include <new>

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

void Average::add(const TensorDict& model, double weight) try {
  require_weight(weight);
  const std::lock_guard lock(state_->mutex);
  require_layout(model, state_->layout ? *state_->layout : layout_of(model), "the first model");
  // All memory is taken before a mean changes, so that a model counts whole or not at all.
  std::vector<Tensor> dense;
  dense.reserve(model.tensors.size());
  for (const auto& [name, tensor] : model.tensors) dense.push_back(dense_on_host(tensor, "a model"));
  if (!state_->layout) state_->begin(model);
  if (weight == 0) return;
  for (std::size_t i = 0; i != dense.size(); ++i)
    state_->means[i].add(static_cast<const std::byte*>(dense[i].data()), dense[i].dtype(), weight);
  state_->weight += weight;
} catch (const std::bad_alloc&) {
  misuse("there is not enough memory to average this model, in which an expanded tensor counts in full");
}

TensorDict Average::result() const {
  const std::lock_guard lock(state_->mutex);
  if (state_->weight == 0) misuse("there is no average, since nothing with a weight above 0 has been added");
  return make_tensors(*state_->layout, state_->metadata,
                      [&](std::size_t index, std::byte* out) { state_->means[index].write(out); });
}

}  // namespace tensorcall::training
