#include "agents/transport_choice.h"

#include <algorithm>

#include <fmt/core.h>

#include "transport/cuda/cuda_transport.h"
#include "transport/tensorpipe/tensorpipe_transport.h"
#include "transport/ucx/ucx_transport.h"

namespace tensorcall::agents {
namespace {

// For transports, which log under a link's lock.
std::function<void(LogLevel, std::string)> deferred_log(const std::shared_ptr<rpc::Engine>& engine) {
  return [weak = std::weak_ptr(engine)](LogLevel level, std::string line) {
    const auto alive = weak.lock();
    if (!alive) return;
    alive->scheduler().post_urgent(detail::make_task([weak, level, line = std::move(line)] {
      if (const auto still = weak.lock()) still->logger().log(level, "{}", line);
    }));
  };
}

// Makes "tensorpipe" or "ucx". Returns null, and says why, if it cannot be used.
std::shared_ptr<Transport> make_optional(const std::string& name, const Options& options,
                                         const std::shared_ptr<Transport>& tcp,
                                         const std::shared_ptr<rpc::Engine>& engine, std::string& obstacle) {
  obstacle = options.tls == true ? "which tls cannot encrypt" : "which this build does not have";
  if (options.tls == true) return nullptr;
  if (name == transport::kTensorPipe) return transport::make_tensorpipe_transport(tcp, deferred_log(engine));
  try {
    transport::load_ucx();
    return transport::make_ucx_transport(tcp, deferred_log(engine));
  } catch (const Error& error) {
    obstacle = fmt::format("since {}", error.what());
    return nullptr;
  }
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
  std::string skipped;
  std::vector<std::shared_ptr<Transport>> chosen;
  for (const std::string& name : options.transports) {
    const auto found = std::find_if(available.begin(), available.end(),
                                    [&](const auto& each) { return each->name() == name; });
    if (found != available.end()) {
      if (std::find(chosen.begin(), chosen.end(), *found) == chosen.end()) chosen.push_back(*found);
    } else if (name == transport::kTensorPipe || name == transport::kUcx) {
      std::string obstacle;
      if (const auto made = make_optional(name, options, tcp, engine, obstacle)) {
        available.push_back(made);
        chosen.push_back(made);
      } else {
        engine->logger().log(LogLevel::warning, "skipping the transport '{}', {}", name, obstacle);
        skipped += fmt::format(". It skips '{}', {}", name, obstacle);
      }
    } else if (name != transport::CudaTransport::kName) {
      throw UsageError(fmt::format(
          "transports (TENSORCALL_TRANSPORTS) names '{}', but the choices are shm, tcp, cuda_ipc, "
          "ucx and tensorpipe",
          name));
    }
  }
  // It carries no calls itself.
  if (chosen.empty() && std::ranges::count(options.transports, transport::CudaTransport::kName) != 0)
    chosen = {shm, tcp};
  if (chosen.empty())
    throw UsageError("transports (TENSORCALL_TRANSPORTS) names none that can be used: add shm or tcp" +
                     skipped);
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
