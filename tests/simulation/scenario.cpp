#include "tests/simulation/scenario.h"

#include <fmt/core.h>

namespace tensorcall::simulation {

Scenario::Scenario(Random& random, Features without, Sabotage sabotage) : sabotage(sabotage) {
  for (std::size_t i = 0; i < features.size(); ++i) {
    const int left_out_one_in = static_cast<Feature>(i) == Feature::elastic ? 2 : 4;
    features[i] = !random.one_in(left_out_one_in) && !without[i];
  }
  ranks = 2 + random.below(kMostRanks - 1);
  const int latecomers = random.below(ranks);
  founders = has(Feature::elastic) ? ranks - latecomers : ranks;
  failover = random.one_in(2);
  credit_bytes = random.pick<std::uint64_t>({8, 32, 128}) << (has(Feature::small_credit) ? 10 : 20);
  backlog_bytes = random.pick<std::uint64_t>({32, 256, 1024}) << (has(Feature::small_backlog) ? 10 : 20);
  max_running_handlers = (1 + random.below(3)) * (has(Feature::few_handlers) ? 1 : 64);
  batch = {.max_size = random.pick({2, 3, 64}), .max_wait = random.pick<Duration>({0ms, 1ms, 4ms})};
  faults = random.pick({0, 0, 1, 2, 3});
  settles = random.one_in(2);
  longest_work = random.pick<Duration>({100us, 3ms, 20ms});
  longest_delay = random.pick<Duration>({5us, 200us, 3ms});
  slow_way_delay = random.pick<Duration>({0ms, 0ms, 5ms});
  holds_frames = random.one_in(2);
  window = random.pick({4, 1000});
  has_descriptors = !random.one_in(3);
  spins = !random.one_in(4);
  shares_lock = random.one_in(3);
}

std::string Scenario::describe() const {
  std::string text = fmt::format(
      "ranks {}, founders {}, failover {}, credit {}, backlog {}, handlers {}, batches of {} in {} us, "
      "faults {}, settles {}, delays "
      "of {} + {} us, holds frames {}, window {}, descriptors {}, spins {}, shares a lock {}, with",
      ranks, founders, failover, credit_bytes, backlog_bytes, max_running_handlers, batch.max_size,
      batch.max_wait / 1us, faults, settles, longest_delay / 1us, slow_way_delay / 1us, holds_frames, window,
      has_descriptors, spins, shares_lock);
  for (std::size_t i = 0; i < features.size(); ++i) {
    if (features[i]) text += fmt::format(" {}", kFeatureNames[i]);
  }
  return text;
}

}  // namespace tensorcall::simulation
