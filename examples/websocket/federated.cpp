// Federated averaging, with clients that reach rank 0 only by WebSocket. Rank 0 listens on PORT, and the
// others dial URL, through PROXY if that is given:
//
//   tensorcall run -n 3 federated 8081 ws://127.0.0.1:8080/tensorcall
#include <algorithm>
#include <iostream>
#include <numeric>

#include <tensorcall/tensorcall.h>
#include <tensorcall/training/model_sync.h>

#include "transport.h"

namespace {

namespace tc = tensorcall;

constexpr int kRounds = 4;
constexpr std::int64_t kWeights = 1 << 20;

// Each client's data pulls every weight halfway to its rank.
void train_rounds(tc::training::ModelSync& sync, int rank) {
  for (std::uint64_t round = 0; round != kRounds; ++round) {
    const tc::training::Version version = sync.pull(round);
    for (float& weight : std::span(version.model.tensors[0].second.data<float>(), kWeights))
      weight += (static_cast<float>(rank) - weight) / 2;
    sync.push(version);
  }
}

void lead_rounds(tc::training::ModelSync& sync, int clients) {
  std::vector<int> ranks(clients);
  std::iota(ranks.begin(), ranks.end(), 1);
  tc::training::TensorDict model{{{"weight", tc::Tensor::from(std::vector<float>(kWeights), {kWeights})}}};
  for (int round = 1; round <= kRounds; ++round) {
    sync.publish(model);
    const tc::training::RoundResult result = sync.collect(ranks);
    model = result.model;
    const tc::Tensor& weights = model.tensors[0].second;
    std::cout << "round " << round << ": " << result.updates << " updates of " << weights.nbytes()
              << " bytes, weights at " << weights.data<float>()[kWeights - 1] << std::endl;
  }
}

void federate(const std::vector<std::string>& arguments) {
  if (arguments.size() < 2 || arguments.size() > 3) throw tc::UsageError("usage: federated PORT URL [PROXY]");
  tc::Options options = tc::Options::from_env();
  websocket::Settings settings;
  if (options.rank == 0) {
    settings.port = std::stoi(arguments[0]);
  } else {
    settings.url = arguments[1];
    settings.proxy = arguments.size() == 3 ? arguments[2] : "";
  }
  options.custom_transports = {websocket::make_transport(settings)};
  options.transports = {"websocket"};
  options.rendezvous_transport = "websocket";
  // One path to join by, instead of a sequence to search.
  options.rendezvous_port = 1000;

  tc::ProcessGroupAgent agent(options);
  tc::training::ModelSync sync(agent, "model");
  agent.join();
  agent.rank() == 0 ? lead_rounds(sync, agent.world_size() - 1) : train_rounds(sync, agent.rank());
  agent.shutdown();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    federate({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
