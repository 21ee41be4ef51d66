// An echo of a real model's state dict, in each mode that can carry it.
#include "bench/agent/scenarios.h"
#include "examples/mobilenet.h"

namespace tensorcall::bench {

std::vector<AgentScenario> state_dict_scenarios() {
  // Only a label. Building the model to count them would cost every other scenario's processes too.
  constexpr std::size_t kModelBytes = 14'156'352;
  const auto with = [&](Mode mode) {
    return value_echo("state_dict", mode, [](std::size_t) { return examples::mobilenet_state_dict(); },
                      {kModelBytes});
  };
  return {with(Mode::tensor_zip), with(Mode::pickle)};
}

}  // namespace tensorcall::bench
