#include "training/embedding/held_table.h"

#include <algorithm>

namespace tensorcall::training {
namespace {

constexpr std::int64_t kPieceBytes = 16 << 20;

}  // namespace

HeldTable::~HeldTable() {
  for (std::size_t server = spec_.servers.size(); server-- != 0;) {
    try {
      service_.start(spec_.servers[server], verb::kRelease, token_).wait();
    } catch (const Error&) {
      // The hold lapses.
    }
  }
}

// The lead comes first, since its hold waits for a whole step.
RowState HeldTable::hold() {
  RowState worst = RowState::whole;
  for (const int rank : spec_.servers) {
    const auto [state, steps] = service_.call<std::pair<RowState, std::int64_t>>(rank, verb::kHold, token_);
    if (rank == spec_.lead()) steps_ = steps;
    worst = std::max(worst, state);
  }
  return worst;
}

std::int64_t HeldTable::rows_per_piece() const {
  return std::max<std::int64_t>(1, kPieceBytes / (std::ssize(spec_.arrays()) * spec_.dim * 4));
}

std::vector<Tensor> HeldTable::read(std::int64_t first, std::int64_t end, ArrayRange range) const {
  std::vector<Future<std::vector<Tensor>>> replies;
  for (std::int64_t server = 0; server != spec_.server_count(); ++server) {
    const std::int64_t from = spec_.rows_below(first, server);
    replies.push_back(service_.start<std::vector<Tensor>>(spec_.servers[server], verb::kRead, token_, from,
                                                          spec_.rows_below(end, server) - from, range.begin,
                                                          range.end));
  }
  std::vector<Tensor> arrays(range.end - range.begin);
  for (Tensor& array : arrays) array = Tensor::empty({end - first, spec_.dim}, DType::float32);
  for (std::int64_t server = 0; server != spec_.server_count(); ++server) {
    const std::vector<Tensor> own = Service::finish(std::move(replies[server]));
    for (std::size_t i = 0; i != arrays.size(); ++i) {
      const Tensor place = rows_of(server, first, arrays[i]);
      if (own.at(i).shape() != place.shape()) throw SerializationError("a server has sent other rows");
      for (std::int64_t row = 0; row != place.shape()[0]; ++row) {
        std::copy_n(own[i].data<float>() + row * spec_.dim, spec_.dim,
                    place.data<float>() + row * place.strides()[0]);
      }
    }
  }
  return arrays;
}

void HeldTable::write(std::int64_t first, const std::vector<Tensor>& arrays, std::size_t first_array) const {
  std::vector<Future<void>> replies;
  for (std::int64_t server = 0; server != spec_.server_count(); ++server) {
    std::vector<std::optional<Tensor>> own(spec_.arrays().size());
    for (std::size_t i = 0; i != arrays.size(); ++i) own[first_array + i] = rows_of(server, first, arrays[i]);
    replies.push_back(service_.start(spec_.servers[server], verb::kWrite, token_,
                                     spec_.rows_below(first, server), std::move(own)));
  }
  for (Future<void>& reply : replies) Service::finish(std::move(reply));
}

void HeldTable::reset() const {
  std::vector<Future<void>> replies;
  replies.reserve(spec_.servers.size());
  for (const int rank : spec_.servers) replies.push_back(service_.start(rank, verb::kReset, token_));
  for (Future<void>& reply : replies) Service::finish(std::move(reply));
}

void HeldTable::finish_writing(std::int64_t steps) const {
  for (const int rank : spec_.servers) service_.call(rank, verb::kWritten, token_, steps);
}

// A view of one server's rows in an array that starts at the id `first`.
Tensor HeldTable::rows_of(std::int64_t server, std::int64_t first, const Tensor& array) const {
  const std::int64_t from = spec_.rows_below(first, server);
  const std::int64_t count = spec_.rows_below(first + array.shape()[0], server) - from;
  const std::int64_t skipped = count == 0 ? 0 : from * spec_.server_count() + server - first;
  return Tensor::view(array.data<float>() + skipped * spec_.dim, {count, spec_.dim},
                      {spec_.server_count() * spec_.dim, 1});
}

}  // namespace tensorcall::training
