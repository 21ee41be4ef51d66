// One agent's part in the counting of remote references: as an owner, and as a holder.
//
// An owner lists who holds each value. A reference in a message stays held by its sender until the receiver
// has told the owner, so the list is never empty too early, whatever overtakes what.
//
// Thread-safe. It takes no lock but its own and posts all that may, so it can be called under a link's lock.
#pragma once

#include <list>
#include <mutex>
#include <set>

#include <tensorcall/detail/lineage.h>

#include "rpc/references/holder_table.h"
#include "rpc/references/owner_table.h"

namespace tensorcall::rpc {

class References : public std::enable_shared_from_this<References> {
 public:
  // The rest of the group, and the agent's threads. It may lose, delay and reorder.
  class Network {
   public:
    virtual ~Network() = default;

    virtual Presence presence_of(std::uint64_t incarnation) = 0;
    // Calls back once, from a task.
    virtual void send(const HolderTable::Batch& batch, std::function<void(Delivery)> on_end) = 0;
    // For what may run a user's code, and for the rest.
    virtual void post(std::unique_ptr<Task> task) noexcept = 0;
    virtual void post_urgent(std::unique_ptr<Task> task) noexcept = 0;
  };

  // A call on the owner that is to make a value.
  class Maker {
   public:
    Maker(std::shared_ptr<References> references, const ReferenceId& id, std::string function);
    Maker(const Maker&) = delete;
    Maker& operator=(const Maker&) = delete;
    ~Maker();

    const ReferenceId& id() const noexcept { return id_; }
    void keep(Value value) const;
    void fail(Failure failure) const;

   private:
    const std::shared_ptr<References> references_;
    const ReferenceId id_;
    const std::string function_;
  };

  // `timeout_ticks` is how many ticks a member may be silent, and stay one.
  References(std::uint64_t incarnation, int timeout_ticks, std::unique_ptr<Network> network);

  std::uint64_t incarnation() const noexcept { return self_; }
  bool holds(const Value& reference) const noexcept;
  // Throws UsageError for a reference that another agent of this process holds.
  const detail::ReferenceBody& require_own(const Value& reference) const;

  // These return a reference. The creator must hold that of `create` until its call has ended, and `report`
  // it if that has failed.
  Value keep(int own_rank, Value value);
  Value create(int owner_rank, std::uint64_t owner);
  Value receive(const ReferenceId& id, int owner_rank, const Acknowledgement& ack);
  void report(const ReferenceId& id, Failure failure);
  // For what was sent over a connection that has ended, and may have arrived.
  void hold_for(std::uint64_t receiver, std::vector<Value> references);

  // These are for a value that this agent owns, while a reference to it is kept.
  std::optional<Outcome> outcome(const ReferenceId& id);
  void when_settled(const ReferenceId& id, std::unique_ptr<Task> task);
  std::optional<Outcome> await(const ReferenceId& id, Duration timeout);

  // Returns false if they were meant for another incarnation.
  bool apply(const Claims& claims);
  // About once a second.
  void tick();
  // For an owner that is leaving, and can get no more calls from any other incarnation. Fails the references
  // whose value only such a call could have made.
  void expect_makers_only_from(const std::set<std::uint64_t>& creators);
  // Frees every value, and ends every wait for one.
  void close();

  // Whether it keeps anything about any reference.
  bool is_empty();
  // Those that it owns, made or not.
  std::size_t value_count();

 private:
  class Handle;

  struct InDoubt {
    std::uint64_t receiver;
    std::vector<Value> references;
    int ticks = 0;
    int ticks_away = 0;
  };

  template <class Change>
  bool change(Change work);
  Value handle_for(const ReferenceId& id, int owner_rank);
  void release(const ReferenceId& id) noexcept;
  void flush(std::uint64_t owner);

  const detail::Lineage lineage_;
  const std::uint64_t self_;
  const int timeout_ticks_;
  const std::unique_ptr<Network> network_;

  std::mutex mutex_;
  OwnerTable owned_;
  HolderTable held_;
  std::list<InDoubt> in_doubt_;
  std::uint64_t created_ = 0;
  bool is_closed_ = false;
};

}  // namespace tensorcall::rpc
