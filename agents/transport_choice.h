// The transports that an agent's options name. These throw UsageError for a name that stands for none.
#pragma once

#include <memory>
#include <vector>

#include <tensorcall/options.h>
#include <tensorcall/transport.h>

#include "rpc/engine.h"

namespace tensorcall::agents {

// Best first.
std::vector<std::shared_ptr<Transport>> transports_for_calls(const Options& options,
                                                             const std::shared_ptr<Transport>& shm,
                                                             const std::shared_ptr<Transport>& tcp,
                                                             const std::shared_ptr<rpc::Engine>& engine);
std::shared_ptr<Transport> transport_for_rendezvous(const Options& options,
                                                    const std::shared_ptr<Transport>& tcp);

}  // namespace tensorcall::agents
