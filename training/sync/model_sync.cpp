#include <new>

#include <tensorcall/training/model_sync.h>

#include "training/sync/publisher.h"
#include "training/sync/replica.h"

namespace tensorcall::training {

struct [[gnu::visibility("hidden")]] ModelSync::Parts {
  Parts(const Service& own_service, const SyncOptions& options)
      : service(own_service), server(options.server), replica(service, options) {
    if (service.agent().rank() == server) on_server = Publisher::serve(service, options);
  }

  Publisher& publisher() const {
    if (!on_server)
      misuse("only rank {}, the server of {}, can publish and collect", server, service.title());
    return *on_server;
  }

  const Service service;
  const int server;
  Replica replica;
  std::shared_ptr<Publisher> on_server;
};

ModelSync::ModelSync(ProcessGroupAgent& agent, const std::string& name, const SyncOptions& options) {
  if (!(options.top_k > 0 && options.top_k <= 1))
    misuse("top_k is {}, but must be a share above 0 and at most 1", options.top_k);
  if (options.server < 0 || (!agent.options().elastic && options.server >= agent.world_size()))
    misuse("server is rank {}, which the group does not have", options.server);
  parts_ = std::make_unique<Parts>(Service(agent, "model", name), options);
}

ModelSync::ModelSync(ModelSync&&) noexcept = default;
ModelSync& ModelSync::operator=(ModelSync&&) noexcept = default;
ModelSync::~ModelSync() = default;

std::uint64_t ModelSync::publish(const TensorDict& model) try {
  return parts_->publisher().publish(model);
} catch (const std::bad_alloc&) {
  misuse("there is not enough memory to publish this model, in which an expanded tensor counts in full");
}

RoundResult ModelSync::collect(const std::vector<int>& ranks, Duration timeout, int minimum) {
  return parts_->publisher().collect(ranks, timeout, minimum);
}

Version ModelSync::pull(std::uint64_t after) { return parts_->replica.pull(after); }

bool ModelSync::push(const Version& trained, double weight) { return parts_->replica.push(trained, weight); }

bool ModelSync::has_missed_a_round() const { return parts_->replica.has_missed_a_round(); }

}  // namespace tensorcall::training
