#include <algorithm>
#include <new>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <tensorcall/training/model_sync.h>

#include "training/sync/bucket_pull.h"
#include "training/sync/overlap.h"
#include "training/sync/publisher.h"
#include "training/sync/uploader.h"

namespace tensorcall::training {

struct [[gnu::visibility("hidden")]] ModelSync::Parts {
  Parts(const Service& own_service, const SyncOptions& options)
      : service(own_service),
        servers(options.servers.empty() ? std::vector{options.server} : options.servers),
        replica(service, servers, options.compress || options.lossy != Lossy::none),
        uploader(service, options, servers.front(), replica) {
    const ProcessGroupAgent& agent = service.agent();
    for (const int rank : servers) {
      if (rank < 0 || (!agent.options().elastic && rank >= agent.world_size()))
        misuse("server is rank {}, which the group does not have", rank);
      if (std::ranges::count(servers, rank) != 1) misuse("rank {} is listed twice as a server", rank);
    }
    if (std::ranges::count(servers, agent.rank()) != 0) on_server = Publisher::serve(service, options);
  }

  Parts(const Parts&) = delete;
  Parts& operator=(const Parts&) = delete;
  // The agent keeps the publisher, which must not go on reading the user's tensors.
  ~Parts() {
    if (on_server && !lineage.forked()) on_server->drop_live();
  }

  Publisher& publisher() const {
    if (!on_server)
      misuse("only rank {}, the server of {}, can publish and collect", fmt::join(servers, " or "),
             service.title());
    return *on_server;
  }
  void require_number(std::uint64_t number) const {
    if (number == 0 && servers.size() != 1)
      misuse(
          "{} has several servers, so publish needs a version, such as the step's number. Counting would mix "
          "two steps once one server had failed to publish or been restarted",
          service.title());
  }
  std::uint64_t publish(const std::function<Value(SnapshotBuilder&)>& fill, std::uint64_t number,
                        bool may_fail) const {
    require_number(number);
    return copying([&] { return publisher().publish(fill, number, may_fail); });
  }
  template <class Copy>
  static std::invoke_result_t<Copy> copying(Copy copy) try {
    return copy();
  } catch (const std::bad_alloc&) {
    misuse("there is not enough memory to publish this model, in which an expanded tensor counts in full");
  }
  void require_rounds() const {
    if (servers.size() != 1) misuse("{} has several servers, and rounds need one", service.title());
  }

  const detail::Lineage lineage;
  const Service service;
  const std::vector<int> servers;
  Replica replica;
  Uploader uploader;
  std::shared_ptr<Publisher> on_server;
};

struct [[gnu::visibility("hidden")]] Prefetched::State : Fetched{};
struct [[gnu::visibility("hidden")]] Buckets::State : BucketPull {
  using BucketPull::BucketPull;
};

Prefetched::Prefetched(std::unique_ptr<State> state)
    : number_(state->listings.front()->stamp.number), bytes_(state->bytes), state_(std::move(state)) {}
Prefetched::Prefetched(Prefetched&&) noexcept = default;
Prefetched& Prefetched::operator=(Prefetched&&) noexcept = default;
Prefetched::~Prefetched() = default;

Buckets::Buckets(std::unique_ptr<State> state) : state_(std::move(state)) {}
Buckets::Buckets(Buckets&&) noexcept = default;
Buckets& Buckets::operator=(Buckets&&) noexcept = default;
Buckets::~Buckets() = default;

std::uint64_t Buckets::number() const noexcept { return state_->number(); }

bool Buckets::is_at_end() const noexcept { return state_->is_at_end(); }

std::optional<TensorDict> Buckets::next() { return state_->next(); }

ModelSync::ModelSync(ProcessGroupAgent& agent, const std::string& name, const SyncOptions& options) {
  if (!(options.top_k > 0 && options.top_k <= 1))
    misuse("top_k is {}, but must be a share above 0 and at most 1", options.top_k);
  parts_ = std::make_unique<Parts>(Service(agent, "model", name), options);
}

ModelSync::ModelSync(ModelSync&&) noexcept = default;
ModelSync& ModelSync::operator=(ModelSync&&) noexcept = default;
ModelSync::~ModelSync() = default;

std::uint64_t ModelSync::publish(const TensorDict& model, std::uint64_t number) {
  const auto fill = [&](SnapshotBuilder& builder) {
    builder.add(model);
    return model.metadata;
  };
  return parts_->publish(fill, number, false);
}

std::uint64_t ModelSync::publish_buckets(const std::function<std::optional<TensorDict>()>& next,
                                         std::uint64_t number) {
  const auto fill = [&](SnapshotBuilder& builder) {
    Value metadata;
    while (std::optional<TensorDict> bucket = next()) {
      builder.add(*bucket);
      metadata = std::move(bucket->metadata);
    }
    return metadata;
  };
  return parts_->publish(fill, number, true);
}

std::uint64_t ModelSync::begin_live(const TensorDict& model, LiveOptions options) {
  parts_->require_number(options.number);
  return parts_->publisher().begin_live(model, std::move(options));
}

void ModelSync::end_live() {
  Parts::copying([&] { parts_->publisher().end_live(); });
}

RoundResult ModelSync::collect(const std::vector<int>& ranks, Duration timeout, int minimum) {
  parts_->require_rounds();
  return parts_->publisher().collect(ranks, timeout, minimum);
}

Version ModelSync::pull(std::uint64_t after, std::optional<Duration> timeout) {
  return parts_->replica.pull({after, timeout});
}

std::uint64_t ModelSync::pull_into(const TensorDict& model, const PullOptions& options) {
  return parts_->replica.pull_into(model, options);
}

Prefetched ModelSync::prefetch(const TensorDict& model, const PullOptions& options) {
  return Prefetched(
      std::make_unique<Prefetched::State>(Prefetched::State{parts_->replica.prefetch(model, options)}));
}

std::uint64_t ModelSync::apply(Prefetched&& version, const TensorDict& model) {
  const std::unique_ptr<Prefetched::State> fetched = std::move(version.state_);
  if (!fetched) misuse("this version of {} has been applied already", parts_->service.title());
  return parts_->replica.apply(std::move(*fetched), model);
}

Buckets ModelSync::pull_buckets(const PullOptions& options, bool keep, const ChooseRegion& choose) {
  return Buckets(std::make_unique<Buckets::State>(parts_->replica, options, keep, choose));
}

void ModelSync::seed_from_devices(bool is_allowed) { parts_->replica.seed_from_devices(is_allowed); }

bool ModelSync::is_torn() const noexcept { return parts_->replica.is_torn(); }

bool ModelSync::push(const Version& trained, double weight) {
  parts_->require_rounds();
  return parts_->uploader.push(trained, weight);
}

bool ModelSync::has_missed_a_round() const { return parts_->replica.has_missed_a_round(); }

}  // namespace tensorcall::training

bool tensorcall::detail::has_overlaps(const training::TensorDict& model) {
  return training::find_overlap(model, training::layout_of(model)).has_value();
}
