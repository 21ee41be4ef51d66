// The calling side of a table.

#include <algorithm>
#include <atomic>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <tensorcall/training/embedding.h>

#include "training/embedding/batch.h"
#include "training/embedding/checkpoint.h"
#include "training/embedding/rows.h"
#include "training/embedding/server.h"
#include "training/embedding/state.h"
#include "training/layout.h"
#include "training/random.h"

namespace tensorcall::training {
namespace {

Shape shape_of_rows(const Tensor& ids, std::int64_t dim) {
  Shape shape = ids.shape();
  shape.push_back(dim);
  return shape;
}

}  // namespace

class [[gnu::visibility("hidden")]] EmbeddingTable::Client {
 public:
  Client(ProcessGroupAgent & agent, const std::string& name, const TableOptions& options)
      : service_(agent, "table", name), spec_(options, agent), used_(serve_used(service_)) {
    const auto own = std::ranges::find(spec_.servers, agent.rank());
    if (own != spec_.servers.end()) serve_table(service_, spec_, own - spec_.servers.begin(), used_);
  }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client() { delete spare_; }

  Tensor pull(const Tensor& ids) {
    const Loan batch = batch_of(ids);
    const RowIndex& index = batch->index;
    std::vector<std::pair<std::size_t, Future<Tensor>>> replies;
    for (std::size_t server = 0; server != spec_.servers.size(); ++server) {
      if (index.count_of(server) == 0) continue;
      replies.emplace_back(
          server, service_.start<Tensor>(spec_.servers[server], verb::kPull, batch->rows_of(server)));
    }
    const bool from_one = replies.size() == 1;
    if (!from_one) batch->values.resize(index.rows().size() * spec_.dim);
    Tensor part;
    for (auto& [server, reply] : replies) {
      part = Service::finish(std::move(reply));
      if (part.shape() != Shape{index.count_of(server), spec_.dim} || !part.is_contiguous())
        throw SerializationError("a server has sent other rows than were asked for");
      if (!from_one)
        std::copy_n(part.data<float>(), part.numel(), batch->values_of(server, spec_.dim).data<float>());
    }
    Tensor rows = Tensor::empty(shape_of_rows(ids, spec_.dim), DType::float32);
    gather_rows(from_one ? part.data<float>() : batch->values.data(), index.places(), spec_.dim,
                rows.data<float>());
    return rows;
  }

  int push(const Tensor& ids, const Tensor& gradients, std::optional<double> rate) {
    const double lr = rate.value_or(*spec_.optimizer.lr);
    require_rate(lr);
    require_rows(ids, gradients, "gradients");
    if (spec_.synchronous) require_trainer();
    const Loan batch = batch_of(ids);
    batch->values.assign(batch->index.rows().size() * spec_.dim, 0.0f);
    add_rows(batch->values.data(), batch->index.places(), gradients);
    // Here too, since one server's refusal would not keep the others from an asynchronous step.
    require_finite(batch->values);
    if (spec_.synchronous) return join_step(*batch, lr);
    if (batch->values.empty()) return 1;
    // Also to those with no rows, so that all count the same steps.
    send_rows(*batch, 0, verb::kUpdate, lr);
    return 1;
  }

  void leave() {
    if (!spec_.synchronous) return;
    require_trainer();
    connect();
    service_.call(spec_.lead(), verb::kLeave);
  }

  const std::vector<int>& trainers() const noexcept { return spec_.trainers; }

  void assign(const Tensor& ids, const Tensor& rows) {
    require_rows(ids, rows, "rows");
    const Loan batch = batch_of(ids);
    batch->values.resize(batch->index.rows().size() * spec_.dim);
    scatter_rows(batch->values.data(), batch->index.places(), spec_.dim,
                 dense_on_host(rows, "rows").data<float>());
    send_rows(*batch, 0, verb::kAssign);
  }

  void save(const std::filesystem::path& folder) {
    connect();
    save_table(service_, spec_, folder);
  }

  void load(const std::filesystem::path& folder) {
    connect_anew();
    load_table(service_, spec_, folder);
  }

  TensorDict state(TableState which) {
    connect();
    return read_state(service_, spec_, which);
  }

  void load_state(TableState which, const TensorDict& state) {
    connect_anew();
    write_state(service_, spec_, which, state);
  }

  void reset() {
    connect_anew();
    reset_state(service_, spec_);
  }

 private:
  struct GiveBack {
    void operator()(Batch* batch) const noexcept { delete owner->spare_.exchange(batch); }
    Client* owner;
  };
  // A thread that finds the spare taken makes a batch of its own, so that a pull never waits for a push.
  using Loan = std::unique_ptr<Batch, GiveBack>;

  Loan batch_of(const Tensor& ids) {
    Batch* spare = spare_.exchange(nullptr);
    Loan batch(spare != nullptr ? spare : new Batch, {this});
    batch->set(ids, spec_, service_.title());
    connect();
    return batch;
  }

  void connect() {
    if (is_connected_) return;
    compare_options();
    if (service_.agent().options().elastic) {
      for (const int rank : spec_.servers) service_.call_for_at_least(kOpenTimeout, rank, verb::kOpen);
      *used_ = true;
    }
    is_connected_ = true;
  }

  // A restarted server may not have made the table yet, or may have made another.
  void connect_anew() { is_connected_ ? compare_options() : connect(); }

  void compare_options() const {
    for (const int rank : spec_.servers) {
      const std::string theirs = service_.await_description(rank);
      if (theirs != spec_.describe())
        misuse("the ranks disagree about {}.\n  rank {}: {}\n  rank {}: {}", service_.title(), rank, theirs,
               service_.agent().rank(), spec_.describe());
    }
  }

  void require_rows(const Tensor& ids, const Tensor& rows, std::string_view what) const {
    const Shape shape = shape_of_rows(ids, spec_.dim);
    if (rows.dtype() == DType::float32 && rows.shape() == shape && rows.device().is_cpu()) return;
    misuse("for these ids, {} must be float32 of shape ({}) on the CPU, and are {} of shape ({})", what,
           fmt::join(shape, ", "), to_string(rows.dtype()), fmt::join(rows.shape(), ", "));
  }

  void require_trainer() const {
    if (std::ranges::binary_search(spec_.trainers, service_.agent().rank())) return;
    misuse("rank {} is not among the trainers of {}, which are [{}]", service_.agent().rank(),
           service_.title(), fmt::join(spec_.trainers, ", "));
  }

  // To each server from the one with index `first` on.
  template <class... More>
  void send_rows(const Batch& batch, std::size_t first, std::string_view verb, More... more) const {
    std::vector<Future<void>> replies;
    for (std::size_t server = first; server != spec_.servers.size(); ++server) {
      replies.push_back(service_.start(spec_.servers[server], verb, batch.rows_of(server),
                                       batch.values_of(server, spec_.dim), more...));
    }
    for (Future<void>& reply : replies) Service::finish(std::move(reply));
  }

  int join_step(const Batch& batch, double lr) {
    if (is_pushing_.exchange(true))
      misuse("a trainer pushes once a step, and another thread's push to {} is waiting", service_.title());
    const std::shared_ptr<void> done(nullptr, [this](void*) { is_pushing_ = false; });
    const std::uint64_t ticket = batch.values.empty() ? kNoTicket : ++last_ticket_;
    if (ticket != kNoTicket) send_rows(batch, 1, verb::kStage, ticket);
    try {
      return service_.call<int>(spec_.lead(), verb::kPush, batch.rows_of(0), batch.values_of(0, spec_.dim),
                                lr, ticket);
    } catch (const TimeoutError&) {
      const std::vector<int> late = late_trainers();
      if (late.empty()) throw;
      throw TimeoutError(fmt::format("a step of {} timed out without a push from rank {}. A trainer that has "
                                     "run out of data must call leave",
                                     service_.title(), fmt::join(late, ", ")),
                         true);
    }
  }

  std::vector<int> late_trainers() const {
    auto reply = service_.start<std::vector<int>>(spec_.lead(), verb::kMissing);
    if (!reply.wait(std::chrono::seconds(1)) && reply.cancel()) return {};
    std::vector<int> late = reply.get();
    std::erase(late, service_.agent().rank());
    return late;
  }

  const Service service_;
  const TableSpec spec_;
  const Used used_;
  std::atomic<bool> is_connected_{false};
  std::atomic<Batch*> spare_{nullptr};
  std::atomic<bool> is_pushing_{false};
  // Guarded by that. A trainer that is restarted must not use its old tickets.
  std::uint64_t last_ticket_ = unique_number();
};

EmbeddingTable::EmbeddingTable(ProcessGroupAgent& agent, const std::string& name, const TableOptions& options)
    : client_(std::make_unique<Client>(agent, name, options)) {}
EmbeddingTable::EmbeddingTable(EmbeddingTable&&) noexcept = default;
EmbeddingTable& EmbeddingTable::operator=(EmbeddingTable&&) noexcept = default;
EmbeddingTable::~EmbeddingTable() = default;

Tensor EmbeddingTable::pull(const Tensor& ids) { return client_->pull(ids); }
int EmbeddingTable::push(const Tensor& ids, const Tensor& gradients, std::optional<double> lr) {
  return client_->push(ids, gradients, lr);
}
void EmbeddingTable::leave() { client_->leave(); }
std::vector<int> EmbeddingTable::trainers() const { return client_->trainers(); }
void EmbeddingTable::assign(const Tensor& ids, const Tensor& rows) { client_->assign(ids, rows); }
void EmbeddingTable::save(const std::filesystem::path& folder) { client_->save(folder); }
void EmbeddingTable::load(const std::filesystem::path& folder) { client_->load(folder); }
TensorDict EmbeddingTable::state(TableState which) { return client_->state(which); }
void EmbeddingTable::load_state(TableState which, const TensorDict& state) {
  client_->load_state(which, state);
}
void EmbeddingTable::reset() { client_->reset(); }

}  // namespace tensorcall::training
