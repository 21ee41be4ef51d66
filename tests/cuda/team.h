// Joined groups whose rank 0 is the test, and the routes by which its CUDA tensors can reach a peer.
#pragma once

#include "tests/cuda/peer_process.h"

namespace tensorcall::test {

struct Member {
  enum class Place : std::uint8_t { used_process, new_process, this_process };

  Settings settings;
  // Any of these makes the process a new one.
  Variables variables;
  Place place = Place::used_process;
};

class Team {
 public:
  // Ends the processes that wait to be used again.
  static void dismiss_all();

  explicit Team(const std::vector<Member>& others, const Settings& own = {});
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team() { shutdown(); }

  // These two are for ranks in this process.
  Agent& agent(int rank = 0) { return ranks_.at(rank)->agent(); }
  void destroy(int rank) { ranks_.erase(rank); }
  PeerProcess& process(int rank) { return *processes_.at(rank); }
  // Shuts down gracefully, destroys the agents, and waits until new processes have exited.
  void shutdown();

 private:
  Port port_;
  std::map<int, std::unique_ptr<Rank>> ranks_;
  std::map<int, std::shared_ptr<PeerProcess>> processes_;
};

enum class Route : std::uint8_t { ipc, ipc_beside_tcp, host, host_beside_shm, two_agents, self };

void PrintTo(Route route, std::ostream* out);
// That of a tensor that is neither given nor shared.
CudaPath path_of(Route route);

// Rank 0, and a peer at the other end of a route.
class Pair {
 public:
  explicit Pair(Route route, Member other = {}, Settings own = {});

  Agent& agent() { return team.agent(); }
  PeerStats stats() { return agent().stats(peer); }
  std::uint64_t sent(CudaPath path) { return stats().sent.cuda_tensors(path); }
  std::uint64_t received(CudaPath path) { return stats().received.cuda_tensors(path); }

  template <class Result = Value, class... Args>
  Result call(std::string_view function, Args&&... args) {
    return agent().call<Result>(peer, function, std::forward<Args>(args)...);
  }
  Future<> start(std::string_view function, const Value& argument);
  Tensor echo(Tensor tensor);
  // What the peer reads in it.
  Tensor seen(Tensor tensor);
  // Where it arrives: a GPU's index, or -1 for the CPU.
  int index_at_peer(const Tensor& tensor);
  Tensor make(Int size, int seed = 0, Handover handover = Handover::copy);
  void keep(Tensor tensor);
  // What the peer now reads in all that it kept.
  std::vector<Tensor> kept();
  // A stand-in counter of the peer's process, and its sum over both ends.
  Int peer_count(const std::string& what);
  Int total_count(const std::string& what);
  // Gives each end a block. That has room for a few more small tensors, so their calls need not allocate.
  void warm_up(const Tensor& tensor);

  UserMemory memory;
  const Route route;
  const int peer;
  Team team;
};

// The argument of "keep".
Value list_of(Tensor tensor);

using OnRoutes = testing::TestWithParam<Route>;
#define RUN_ON_ROUTES(Suite, ...) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(__VA_ARGS__), testing::PrintToStringParamName())
#define RUN_ON_EACH_PATH(Suite) RUN_ON_ROUTES(Suite, Route::ipc, Route::host, Route::two_agents, Route::self)
#define RUN_BETWEEN_PROCESSES(Suite) RUN_ON_ROUTES(Suite, Route::ipc, Route::host)

inline constexpr Int kMiB = 1 << 20;
// Floats that fill a chunk of the host path, and those of an ordinary tensor.
inline constexpr Int kChunk = kMiB / sizeof(float);
inline constexpr Int kSome = 10000;

}  // namespace tensorcall::test
