// What is behind a ProcessGroupAgent: it puts the parts together, and takes them from new to joined to left.
// Thread-safe.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include <tensorcall/agent.h>

#include "agents/membership.h"
#include "agents/peers.h"
#include "transport/cuda/cuda_transport.h"
#include "transport/shm/shm_transport.h"

namespace tensorcall::detail {

class Group {
 public:
  explicit Group(Options options);

  const Options& options() const noexcept { return options_; }
  rpc::Engine& engine() const noexcept { return *engine_; }

  void serve(std::string_view name, std::unique_ptr<Handler> handler, const ServeOptions& options);
  void join();
  void shutdown(Duration timeout);
  // Fails every call and closes every connection, and waits for nothing. Not beside `join` or `shutdown`.
  void disconnect() noexcept;
  // That, and then waits for the running handlers. It must come before the destructor.
  void leave() noexcept;
  Buffer allocate(std::size_t size, Device device);
  // Replaces CudaStreamScope. `find` gets a GPU's index, and runs without locks on the thread that sends,
  // receives or allocates. Before anything else is called.
  void find_streams_with(std::function<void*(int)> find);
  static constexpr auto kHandOverTo = transport::CudaTransport::hand_over_to;

  // These throw UsageError before `join`, and the last also after leaving.
  agents::Peers& peers() const;
  int rank_of(Peer peer) const;
  std::shared_ptr<rpc::Link> link_to(Peer peer) const;

 private:
  std::vector<std::shared_ptr<Transport>> choose_transports() const;
  std::shared_ptr<agents::Authenticator> make_authenticator(const std::string& token,
                                                            std::string_view purpose);
  agents::Member listen(agents::Authenticator& authenticator);

  const Options options_;
  core::EventLoop loop_;
  const std::shared_ptr<transport::CudaTransport> cuda_;
  const std::shared_ptr<rpc::Engine> engine_;
  const std::shared_ptr<Transport> tcp_;
  const std::shared_ptr<transport::ShmTransport> shm_;
  const std::vector<std::shared_ptr<Transport>> transports_;

  // Held through `join` and `shutdown`.
  std::mutex mutex_;
  std::vector<std::shared_ptr<agents::Authenticator>> authenticators_;
  std::vector<std::unique_ptr<Listener>> listeners_;
  std::unique_ptr<agents::Membership> membership_;
  std::shared_ptr<agents::Peers> peers_;
  // Release and acquire: it publishes the roster.
  std::atomic<bool> joined_{false};
};

}  // namespace tensorcall::detail
