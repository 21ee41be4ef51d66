#include "agents/transport_choice.h"

#include <algorithm>

#include <fmt/core.h>

#include "transport/cuda/cuda_transport.h"
#include "transport/tensorpipe/tensorpipe_transport.h"

namespace tensorcall::agents {
namespace {

std::shared_ptr<Transport> tensorpipe_if_wanted(const Options& options, const std::shared_ptr<Transport>& tcp,
                                                const std::shared_ptr<rpc::Engine>& engine) {
  if (options.tls == true || std::ranges::count(options.transports, transport::kTensorPipe) == 0)
    return nullptr;
  return transport::make_tensorpipe_transport(
      tcp, [weak = std::weak_ptr(engine)](LogLevel level, std::string line) {
        const auto alive = weak.lock();
        if (!alive) return;
        alive->scheduler().post_urgent(detail::make_task([weak, level, line = std::move(line)] {
          if (const auto still = weak.lock()) still->logger().log(level, "{}", line);
        }));
      });
}

}  // namespace

std::vector<std::shared_ptr<Transport>> transports_for_calls(const Options& options,
                                                             const std::shared_ptr<Transport>& shm,
                                                             const std::shared_ptr<Transport>& tcp,
                                                             const std::shared_ptr<rpc::Engine>& engine) {
  std::vector<std::shared_ptr<Transport>> available = options.custom_transports;
  if (std::find(available.begin(), available.end(), nullptr) != available.end()) {
    throw UsageError("custom_transports holds a null pointer");
  }
  available.insert(available.end(), {shm, tcp});
  if (auto pipes = tensorpipe_if_wanted(options, tcp, engine)) available.push_back(std::move(pipes));
  std::vector<std::shared_ptr<Transport>> chosen;
  for (const std::string& name : options.transports) {
    const auto found = std::find_if(available.begin(), available.end(),
                                    [&](const auto& each) { return each->name() == name; });
    if (found != available.end()) {
      if (std::find(chosen.begin(), chosen.end(), *found) == chosen.end()) chosen.push_back(*found);
    } else if (name == transport::kTensorPipe) {
      engine->logger().log(LogLevel::warning, "skipping the transport '{}', which {}", name,
                           options.tls == true ? "tls cannot encrypt" : "this build does not have");
    } else if (name != transport::CudaTransport::kName) {
      throw UsageError(
          fmt::format("transports (TENSORCALL_TRANSPORTS) names '{}', but the choices are shm, tcp, cuda_ipc "
                      "and tensorpipe",
                      name));
    }
  }
  // It carries no calls itself.
  if (chosen.empty() && std::ranges::count(options.transports, transport::CudaTransport::kName) != 0)
    chosen = {shm, tcp};
  if (chosen.empty())
    throw UsageError("transports (TENSORCALL_TRANSPORTS) names none that can be used: add shm or tcp");
  return chosen;
}

std::shared_ptr<Transport> transport_for_rendezvous(const Options& options,
                                                    const std::shared_ptr<Transport>& tcp) {
  const std::string& name = options.rendezvous_transport;
  for (const auto& each : options.custom_transports) {
    if (name != tcp->name() && each->name() == name) return each;
  }
  if (name == tcp->name()) return tcp;
  throw UsageError(fmt::format(
      "rendezvous_transport is '{}', but must be tcp or the name of one of custom_transports", name));
}

}  // namespace tensorcall::agents
