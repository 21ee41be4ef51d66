// The settings of an agent, of one call and of one served function.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <tensorcall/buffer.h>
#include <tensorcall/detail/export.h>
#include <tensorcall/limits.h>
#include <tensorcall/mode.h>
#include <tensorcall/store.h>
#include <tensorcall/value.h>

namespace tensorcall {

class Transport;

using Duration = std::chrono::nanoseconds;

// A timeout that never passes.
inline constexpr Duration kNoTimeout = Duration::max();

enum class LogLevel : std::uint8_t { debug, info, warning, error };

// From `first` to `last`, both included.
struct PortRange {
  int first = 0;
  int last = 0;
};

namespace detail {

// What `from_env` has inferred about the launcher's own group. A program that forms another group, by setting
// another world size or making it elastic, is not held to it.
struct LauncherHints {
  // The task's number under Slurm or MPI, until the program is known to have chosen a rank of its own.
  int rank = -1;
  // Whether `from_env` has put that into the options, which it does not for an elastic agent.
  bool has_set_rank = false;
  int world_size = -1;
  // What to do about a rank or a world size that is missing or taken, if the launcher may be the cause.
  std::string advice;
  bool is_on_one_machine = false;
  // Empty if rank 0 is on an unknown machine.
  std::optional<std::string> master_addr;
  // MASTER_ADDR, or empty.
  std::string given_master_addr;
  bool has_master_port = false;
  // Rank 0 waits on master_port too, if that is free, as PyTorch's RPC does.
  bool uses_master_port = false;
  std::string job_id;
  // Slurm's, within the job.
  std::string step_id;
  // LOCAL_RANK and LOCAL_WORLD_SIZE, which say what GPU is this process's own in any group.
  int local_rank = -1;
  int local_world_size = -1;
};

}  // namespace detail

struct TENSORCALL_API Options {
  // Reads the variables that docs/configuration.md lists. Throws UsageError for a malformed one.
  static Options from_env();
  // For a Client. It reads none of the variables that place a process in a job.
  static Options for_client();

  int rank = -1;
  int world_size = -1;
  // Unique in the group. Empty means "worker" followed by the rank.
  std::string name;

  // Rank 0's host: a name, or an IPv4 or IPv6 address.
  std::string master_addr = "127.0.0.1";
  // Identifies the group and is never bound. Rank 0 listens on the first free port among
  // master_port + 101, + 202, ... + 808.
  int master_port = 29500;
  // If not 0, the one port that rank 0 listens on instead.
  int rendezvous_port = 0;
  // Keeps apart jobs that share a master_port.
  std::string job_id;
  // The group's secret, of at least 16 bytes unless the group stays on loopback. Empty means the user's token
  // file, which is made on first use.
  std::string token;

  // The transports that calls may use, best first. "cuda_ipc" carries CUDA tensors beside any of the others.
  std::vector<std::string> transports = {"shm", "tcp", "cuda_ipc"};
  // Transports of your own. List their names in `transports` too.
  std::vector<std::shared_ptr<Transport>> custom_transports;

  Duration join_timeout = std::chrono::minutes(5);
  Duration call_timeout = std::chrono::seconds(60);

  // Handlers and continuations that run at once, not counting those that wait in the library.
  int max_running_handlers = 256;
  // Bytes of requests that one peer may have waiting or running here.
  std::uint64_t credit_bytes = std::uint64_t{256} << 20;
  // Bytes of requests that may wait here for one peer's credit.
  std::uint64_t backlog_bytes = std::uint64_t{1} << 30;
  Limits limits;
  // Adds CRC-32s to the messages that this agent sends.
  bool checksums = false;

  LogLevel log_level = LogLevel::warning;
  // Takes log lines instead of standard error. Called from any thread; must not use the agent.
  std::function<void(LogLevel, std::string_view)> log;

  // A path that every member sees, where rank 0 writes where it listens. It replaces master_addr.
  std::string rendezvous_file;
  // The same through a store of your own. It wins over rendezvous_file.
  std::shared_ptr<Store> store;
  // The interface on which to take calls, such as "eth0". Empty means the one that routes to rank 0.
  std::string network_interface;
  // The TCP ports for calls, and with a file or a store for the rendezvous too. Zeros mean any.
  PortRange port_range;

  detail::LauncherHints launcher_hints;

  // The one device on which all CUDA tensors arrive here. It may be the CPU. It wins over any device map.
  std::optional<Device> receive_cuda_on;
  // By a peer's name: for a GPU here, the index of the peer's GPU on which its tensors arrive. The peer's
  // tensors come back the opposite way, unless it has a map of its own.
  std::map<std::string, std::map<int, int>> device_maps;

  // A group of no fixed size, which members join and leave at any time. Rank 0 founds it. The others may
  // leave their rank unset, and world_size is ignored.
  bool elastic = false;
  // A peer from which no byte comes for this long is unreachable: its calls fail, and later ones try again.
  Duration heartbeat_timeout = std::chrono::seconds(30);
  // A member that stays unreachable for this much longer counts as having left, until it is heard from again.
  // Unset means four times heartbeat_timeout.
  std::optional<Duration> eviction_timeout;
  // Listens for no connections. A peer that wants to call has this agent dial it.
  bool dial_only = false;
  // Whether TCP is encrypted with TLS 1.3, keyed by the token. Unset means that it is with every peer on
  // another machine, and true that it is on this machine too. All members must agree on it.
  std::optional<bool> tls;
  // How the others reach rank 0 to join: "tcp", or one of `custom_transports`, which gets master_addr as it
  // is.
  std::string rendezvous_transport = "tcp";
  // If not empty, the folder in which this agent writes a trace.
  std::string trace;
  // If not 0, the port on which rank 0 listens for `tensorcall top` and `doctor`. Otherwise that is the first
  // free one among master_port + 909, + 1010, ... + 1616, or none if port_range is set.
  int observer_port = 0;
  // Lets the members of an elastic group evict a coordinator that has fallen silent, and go on without it. If
  // the network has split, both sides then go on. Otherwise they wait for it.
  bool failover = false;
  // For how long a thread that expects a small message polls for it before it sleeps. Zero never spins.
  Duration spin = std::chrono::microseconds(100);
  // Keeps this agent apart from those that another library makes in the same job. All members give the same.
  std::string group;
  // If not 0, the TCP port on which the agent's statistics are served to Prometheus. The agents of one
  // process may share a port. `from_env` sets it to TENSORCALL_METRICS_PORT plus the launcher's local rank.
  int metrics_port = 0;
  // The IP address on which that port listens. "0.0.0.0" and "::" mean all of this machine's.
  std::string metrics_host = "127.0.0.1";
};

// When a call is made again after a PeerLostError or an OverloadedError. Its deadline covers all attempts.
struct Retry {
  // In all, with the first.
  int attempts = 5;
  // The longest pause before the second attempt. It doubles with each, and the shortest is half of it.
  Duration backoff = std::chrono::milliseconds(100);
  Duration max_backoff = std::chrono::seconds(5);
  // Declares that running the handler twice does no harm. Otherwise a call that may have run is not made
  // again.
  bool idempotent = false;
};

struct CallOptions {
  // Unset means Options::call_timeout. A blocking call from a handler ends by the deadline of the call that
  // is being served, unless this is kNoTimeout.
  std::optional<Duration> timeout;
  // The request's mode. Unset means the one that suits its arguments.
  std::optional<Mode> mode;
  // Unset means one attempt. One-way sends are never made again.
  std::optional<Retry> retry;
  // Dense CPU tensors that get the result of a call or a fetch, alone or in lists, tuples and dicts. None
  // marks a part that is returned as it arrives. The call borrows them: it may write to them until it has
  // failed or its result has been taken, so an error can leave them half written. docs/memory.md has the
  // rules.
  Value into;
};

// Stacks concurrent calls of a function into one. docs/services.md has the rules.
struct Batch {
  int max_size = 64;
  // For how long the first call of a batch waits for others.
  Duration max_wait = std::chrono::milliseconds(2);
};

struct ServeOptions {
  // Runs one call at a time, in each sender's order. Through a reference, it also takes that value's turn.
  bool serial = false;
  // The reply's mode. Unset means the one that suits the result.
  std::optional<Mode> mode;
  // If not empty, the function is serial together with all others that name this turn.
  std::string turn;
  std::optional<Batch> batch;
};

}  // namespace tensorcall
