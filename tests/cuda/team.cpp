#include "tests/cuda/team.h"

namespace tensorcall::test {
namespace {

// By rank.
std::map<int, std::shared_ptr<PeerProcess>> used_processes;

std::shared_ptr<PeerProcess> process_for(int rank, const Member& member) {
  if (member.place == Member::Place::new_process || !member.variables.empty())
    return std::make_shared<PeerProcess>(member.variables);
  std::shared_ptr<PeerProcess>& used = used_processes[rank];
  if (!used || !used->is_alive()) used = std::make_shared<PeerProcess>();
  return used;
}

Settings on_route(Route route, Settings settings) {
  if (route == Route::ipc_beside_tcp || route == Route::host) settings.shm = false;
  if (path_of(route) == CudaPath::host) settings.cuda_ipc = false;
  return settings;
}

std::vector<Member> others_on(Route route, Member other) {
  if (route == Route::self) return {};
  if (route == Route::two_agents) other.place = Member::Place::this_process;
  other.settings = on_route(route, other.settings);
  return {other};
}

}  // namespace

void Team::dismiss_all() { used_processes.clear(); }

Team::Team(const std::vector<Member>& others, const Settings& own) {
  const int size = static_cast<int>(others.size()) + 1;
  ranks_[0] = std::make_unique<Rank>(Seat{0, size, port_.number(), own});
  for (int rank = 1; rank < size; ++rank) {
    const Member& member = others[rank - 1];
    const Seat seat{rank, size, port_.number(), member.settings};
    if (member.place == Member::Place::this_process) {
      ranks_[rank] = std::make_unique<Rank>(seat);
    } else {
      processes_[rank] = process_for(rank, member);
      processes_[rank]->take(seat);
    }
  }
  in_parallel(size, [&](int rank) {
    if (ranks_.contains(rank)) agent(rank).join();
  });
}

void Team::shutdown() {
  for (const auto& [rank, process] : processes_) process->resume();
  in_parallel(static_cast<int>(ranks_.size()),
              [&](int i) { std::next(ranks_.begin(), i)->second->agent().shutdown(kWaitLimit); });
  ranks_.clear();
  for (const auto& [rank, process] : std::exchange(processes_, {})) {
    if (!process->is_alive() || process->await_leaving()) continue;
    ADD_FAILURE() << "rank " << rank << " died or hangs";
    process->kill();
  }
}

void PrintTo(Route route, std::ostream* out) {
  constexpr std::array kNames{"ipc", "ipc_beside_tcp", "host", "host_beside_shm", "two_agents", "self"};
  *out << kNames.at(static_cast<std::size_t>(route));
}

CudaPath path_of(Route route) {
  if (route == Route::ipc || route == Route::ipc_beside_tcp) return CudaPath::ipc;
  return route == Route::host || route == Route::host_beside_shm ? CudaPath::host : CudaPath::same_process;
}

Pair::Pair(Route route, Member other, Settings own)
    : route(route), peer(route == Route::self ? 0 : 1), team(others_on(route, other), on_route(route, own)) {}

Future<> Pair::start(std::string_view function, const Value& argument) {
  return agent().call_async(peer, function, argument);
}

Tensor Pair::echo(Tensor tensor) { return agent().call<Tensor>(peer, "echo", std::move(tensor)); }

Tensor Pair::seen(Tensor tensor) { return agent().call<Tensor>(peer, "download", std::move(tensor)); }

int Pair::index_at_peer(const Tensor& tensor) { return agent().call<int>(peer, "index", tensor); }

Tensor Pair::make(Int size, int seed, Handover handover) {
  return agent().call<Tensor>(peer, "make", size, seed, handover);
}

void Pair::keep(Tensor tensor) { agent().call(peer, "keep", list_of(std::move(tensor))); }

std::vector<Tensor> Pair::kept() { return agent().call<std::vector<Tensor>>(peer, "keep", Value::list({})); }

Int Pair::peer_count(const std::string& what) { return agent().call<Int>(peer, "count", what); }

Int Pair::total_count(const std::string& what) {
  return peer_count(what) + (path_of(route) == CudaPath::same_process ? 0 : stand_in_count(what));
}

void Pair::warm_up(const Tensor& tensor) {
  // A real driver loads the code of a fill on first use, and may wait for all streams to do so.
  queue_fill(memory.upload(filled(tensor.numel(), 0)), 0);
  echo(tensor);
  synchronize();
}

Value list_of(Tensor tensor) {
  std::vector<Value> items;
  items.emplace_back(std::move(tensor));
  return Value::list(std::move(items));
}

}  // namespace tensorcall::test
