// The single calls of one rank that a report lists: the slowest, the failed and those that never ended. Each
// list is bounded. Times are in seconds since the run began.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <vector>

namespace tensorcall::cli {

struct TracedCall {
  std::string function;
  // The other side's rank, or -1 for a client.
  int peer = -1;
  // Whether the rank has served it, rather than made it.
  bool is_served = false;
  double start = 0;
  double seconds = 0;
  // Empty unless it has failed.
  std::string error;
  // It stands for so many like it, of which it is the first.
  std::uint64_t count = 1;
};

class NotableCalls {
 public:
  static constexpr std::size_t kSlowest = 20;

  // A call's failure comes before its end.
  void on_failure(const TracedCall& call);
  void on_end(TracedCall call);
  void on_unfinished(const TracedCall& call) { unfinished.add(call); }

  // Calls that differ only in their times, and in the numbers in their errors, are listed once.
  struct Groups {
    void add(const TracedCall& call);

    std::map<std::tuple<std::string, int, bool, std::string>, TracedCall> listed;
    // With those that found no room.
    std::uint64_t count = 0;
  };

  Groups failed;
  Groups unfinished;
  // The slowest comes first.
  std::vector<TracedCall> slowest;

 private:
  // By peer. Other links may have events between a failure and the end of its call.
  std::map<int, TracedCall> last_failures_;
};

}  // namespace tensorcall::cli
