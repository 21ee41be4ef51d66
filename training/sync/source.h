// A receiver's side of one publisher, for one pull: the lease on a version, and what that version holds.
// One thread at a time.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "training/condition.h"
#include "training/service.h"
#include "training/sync/blocks.h"

namespace tensorcall::training {

// What a receiver knows of a version on one publisher. It never changes once it is listed.
struct Listing {
  // How a block came about, from the version that the receiver knew before.
  struct Origin {
    // One whose delta is not worth applying counts as rewritten.
    enum class Kind : std::uint8_t { unknown, unchanged, rewritten, patched };

    Kind kind = Kind::unknown;
    // These two are for one that is patched.
    std::uint32_t delta_size = 0;
    Digest before;
  };

  std::size_t size_of(std::size_t block) const noexcept {
    return (*blocks)[block].box.numel() * element_size(dtype_of(block));
  }
  DType dtype_of(std::size_t block) const noexcept { return (*layout)[(*blocks)[block].tensor].dtype; }
  // A version that is read live has no blocks or digests, so no delta can start from it.
  bool is_listed() const noexcept { return blocks != nullptr; }

  Stamp stamp;
  std::shared_ptr<const Layout> layout;
  Value metadata;
  Selection selection;
  std::shared_ptr<const Blocks> blocks;
  // These two are by block.
  std::vector<Digest> digests;
  std::vector<Origin> origins;
};

// By publisher.
using Listings = std::vector<std::shared_ptr<const Listing>>;

class Source {
 public:
  // Takes a lease on each publisher, for the latest version that is later than `after` and that they all
  // have. `known` may be empty. With `may_read_live`, it attaches to that version instead if it is live on
  // all of them, and they are on this machine.
  static std::vector<Source> open(const Service& service, const std::vector<int>& ranks,
                                  const Listings& known, std::uint64_t after, bool may_read_live);
  static Listings list(std::vector<Source>& sources, std::vector<Selection> selections);

  Source(Source&& other) noexcept;
  Source& operator=(Source&&) = delete;
  ~Source() { close(); }

  int rank() const noexcept { return rank_; }
  // Whether calls reach it through shared memory.
  bool is_on_this_machine() const;
  const Opened& opened() const noexcept { return opened_; }
  // Its layout and metadata are there from the start.
  const Listing& listing() const noexcept { return *listing_; }

  // A call under the lease.
  template <class Result = void, class... Args>
  Future<Result> start(std::string_view verb, Args&&... args) const {
    return service_.start<Result>(rank_, verb, opened_.lease, std::forward<Args>(args)...);
  }
  // The calls that follow a join carry its number.
  std::uint64_t begin_join() noexcept {
    has_finished_ = false;
    return ++join_;
  }
  std::uint64_t join() const noexcept { return join_; }
  Future<std::vector<Assignment>> start_to_wait() const;

  // The publisher hears of these two as the lease ends.
  void offer_to_relay(std::uint64_t relay) noexcept { seed_ = relay; }
  void finish(double link_rate) noexcept {
    has_finished_ = true;
    link_rate_ = link_rate;
  }

  // The rest is for a version that is read live.
  bool is_attached() const noexcept { return reader_ != 0; }
  int live_device(std::size_t tensor) const { return live_devices_.at(tensor); }
  Future<std::optional<Tensor>> start_to_fill(std::size_t slot, std::size_t capacity,
                                              const std::vector<Piece>& pieces) const;
  // Returns their listings once the publishers know that they need not copy the version for this pull.
  static Listings detach(std::vector<Source>& sources);

 private:
  Source(const Service& service, int rank, std::shared_ptr<const Listing> known);

  static void agree(std::vector<Source>& sources, std::vector<Source*> behind, std::uint64_t after);
  static bool attach(std::vector<Source>& sources);
  static void describe(std::vector<Source>& sources);
  Future<Opened> start_to_open(std::uint64_t after, Clock::time_point deadline) const;
  void finish_opening(Future<Opened> future, std::uint64_t after, Clock::time_point deadline);
  std::uint64_t known_version() const noexcept;
  void describe(const LayoutPatch& patch);
  void add_digests(const std::vector<Listed>& listed, bool has_base);
  void close() noexcept;

  // The second is for the functions that never block, which most are.
  const Service ordinary_;
  const Service service_;
  const int rank_;
  // Null at first.
  const std::shared_ptr<const Listing> known_;
  Opened opened_;
  std::shared_ptr<Listing> listing_ = std::make_shared<Listing>();
  // By tensor, unless the layout is the known one.
  std::vector<bool> is_new_;
  std::uint64_t join_ = 0;
  bool has_finished_ = false;
  std::uint64_t seed_ = 0;
  double link_rate_ = 0;
  std::uint64_t reader_ = 0;
  std::vector<int> live_devices_;
};

}  // namespace tensorcall::training
