// The other end from an Exporter: it answers probes, keeps the sender's blocks mapped, and says when it is
// done with a range. Calls must not overlap.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "transport/bulk/wire.h"
#include "transport/cuda/ipc/handle_socket.h"
#include "transport/cuda/protocol/pending_tensors.h"
#include "transport/cuda/protocol/task_inbox.h"

namespace tensorcall::transport::cuda {

class Importer {
 public:
  Importer(Wire& wire, std::shared_ptr<TaskInbox> inbox, std::shared_ptr<const PeerConfig> config);

  // For one of the sender's GPUs that was probed.
  const Route& route_from(int source) const;
  // The buffer is given back once the result's loan is gone. If it cannot be had, this fails the arrival.
  std::optional<PendingTensors::Lent> borrow(const Entry& entry, PendingTensors& arrival);
  // Sends what the inbox has brought.
  void flush();

  void on_knock();
  void on_probe(const Probe& probe);
  void on_collect();
  void on_forget(std::uint64_t number);

 private:
  struct Loan;

  void collect();
  std::shared_ptr<Block> block_numbered(std::uint64_t number);
  void answer(std::int16_t source, const Route& route);

  Wire& wire_;
  const std::shared_ptr<TaskInbox> inbox_;
  const std::shared_ptr<const PeerConfig> config_;

  std::optional<Inlet> inlet_;
  std::map<int, Route> routes_;
  std::map<std::uint64_t, std::shared_ptr<Block>> blocks_;
  // Those that may still hold a descriptor.
  std::vector<std::weak_ptr<Block>> unopened_;
  std::vector<std::uint64_t> ended_loans_;
};

}  // namespace tensorcall::transport::cuda
