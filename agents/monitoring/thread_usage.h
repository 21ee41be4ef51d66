// For how long each thread of this process is busy: on a processor, or ready to run and waiting for one. So
// a thread on a crowded machine does not look idle. Calls must not overlap.
#pragma once

#include <map>

namespace tensorcall::agents {

class ThreadUsage {
 public:
  // In seconds.
  struct Sample {
    // By thread id, those that have run. The kernel books a wait for a processor when it ends, so a figure
    // may exceed the time since the last call.
    std::map<int, double> busy;
    // The processor time that no living thread accounts for.
    double of_ended_threads = 0;
  };

  Sample since_last();

 private:
  struct Totals {
    double running = 0;
    double ready_nanoseconds = 0;
    double turns = 0;
  };

  std::map<int, Totals> threads_;
  double process_ = 0;
};

}  // namespace tensorcall::agents
