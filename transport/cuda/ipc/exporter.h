// Lets a connection's receiver map ranges, and keeps each from other uses until it comes back. It finds out
// what the receiver can map by having it try, once for each GPU. Calls must not overlap.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <unordered_map>

#include "transport/bulk/wire.h"
#include "transport/cuda/ipc/handle_socket.h"
#include "transport/cuda/protocol/control_messages.h"
#include "transport/cuda/protocol/item.h"
#include "transport/cuda/protocol/peer_config.h"
#include "transport/cuda/protocol/task_inbox.h"

namespace tensorcall::transport::cuda {

class Exporter {
 public:
  Exporter(Wire& wire, std::shared_ptr<TaskInbox> inbox, const PeerConfig& config);
  Exporter(const Exporter&) = delete;
  Exporter& operator=(const Exporter&) = delete;
  ~Exporter();

  // Returns false if the item must wait for a note from the receiver. Ask again after each.
  bool prepare(const Item& item);
  // These two are for a prepared item. Unless its path is the host, it is lent from `lend` on, and its owner
  // is kept until it comes back.
  CudaPath path_of(const Item& item) const;
  Entry lend(const Item& item);

  void on_door(const std::string& name);
  void on_no_door(std::string reason);
  void on_verdict(const Verdict& verdict, std::string reason);
  void on_collected() noexcept;
  void on_missed(std::uint64_t block) { passed_.erase(block); }
  void on_release(std::uint64_t loan);

 private:
  enum class Door : std::uint8_t { unknown, knocked, known };

  void probe(const Item& item);
  bool pass(Segment& segment);

  Wire& wire_;
  const std::shared_ptr<TaskInbox> inbox_;
  const PeerConfig& config_;

  Door door_ = Door::unknown;
  std::optional<Outlet> outlet_;
  // By the index of a GPU here. Reach::none while its probe is under way.
  std::map<int, Reach> reach_;
  // Those whose probe had no block to try, so that the next item with one probes again.
  std::set<int> untried_;

  // The segments that the receiver has.
  std::set<std::uint64_t> passed_;
  std::size_t uncollected_ = 0;
  bool collecting_ = false;

  std::unordered_map<std::uint64_t, std::shared_ptr<const Range>> loans_;
  std::uint64_t last_loan_ = 0;
};

}  // namespace tensorcall::transport::cuda
