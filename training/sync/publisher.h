// A publisher's side of a ModelSync: the latest version, and its round. Thread-safe.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "training/condition.h"
#include "training/service.h"
#include "training/sync/call_mutex.h"
#include "training/sync/live_version.h"
#include "training/sync/pull_server.h"
#include "training/sync/round.h"
#include "training/sync/snapshot_builder.h"

namespace tensorcall::training {

class Publisher {
 public:
  // The agent keeps it until it leaves.
  static std::shared_ptr<Publisher> serve(const Service& service, const SyncOptions& options);
  Publisher(Service service, const SyncOptions& options);

  // `fill` adds the tensors, and returns the metadata. If it runs the user's code, it may well fail.
  std::uint64_t publish(const std::function<Value(SnapshotBuilder&)>& fill, std::uint64_t number,
                        bool may_fail);
  std::uint64_t begin_live(const TensorDict& model, LiveOptions options);
  void end_live();
  // Ends any live version without copying it.
  void drop_live();
  RoundResult collect(const std::vector<int>& ranks, Duration timeout, int minimum);

 private:
  // A peer that waits for a later version.
  struct Getter {
    Responder<Opened> responder;
    ServedCall call;
    Stamp held;
    std::uint64_t after;
    Duration timeout;
    bool is_straggler = false;
  };
  // An update that is on its way.
  struct Upload {
    int rank;
    std::uint64_t bytes;
    Clock::time_point lapses;
  };

  // These four need the turn.
  Stamp next_stamp(std::uint64_t number) const;
  void build(const std::function<Value(SnapshotBuilder&)>& fill, Stamp stamp, bool may_fail);
  void copy_live();
  void close_live();

  void serve_live(const std::shared_ptr<Publisher>& self) const;
  // Null unless that version is live.
  std::shared_ptr<LiveVersion> find_live(Stamp stamp);
  void on_member_change(const MemberChange& change);
  void on_open(Getter getter);
  Admission on_offer(int rank, Stamp base, std::uint64_t bytes);
  bool on_put(int rank, Stamp base, const Changes& changes, double weight);
  void answer_getters(std::unique_lock<std::mutex> lock);

  const Service service_;
  const SyncOptions options_;
  std::shared_ptr<PullServer> pulls_;

  // Held through `publish`, and guards these three.
  CallMutex publishing_;
  Stamp last_;
  bool keeps_live_ = false;
  History history_;

  std::mutex mutex_;
  Condition changed_;
  // Null before the first, and while its memory is being used for the next.
  std::shared_ptr<const Snapshot> latest_;
  // Writing these two also needs the turn. A snapshot from before the last live version is not served.
  std::shared_ptr<LiveVersion> live_;
  std::uint64_t last_live_ = 0;
  std::optional<Round> round_;
  std::vector<Getter> getters_;
  std::deque<Upload> uploads_;
  // The ranks that the last `collect` lacked, and those that any round has ended without.
  std::vector<int> awaited_;
  std::set<int> stragglers_;
};

}  // namespace tensorcall::training
