// Finds every process that a job has started, however deep, and whichever group or session it moved to.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <set>

namespace tensorcall::cli {

// How long processes have between SIGTERM and SIGKILL.
inline constexpr std::chrono::seconds kGrace{3};

// Has the kernel kill this process when its parent ends.
void die_with(pid_t parent) noexcept;

// While this lives, this process adopts its descendants' orphans, so that none leaves the tree.
class ProcessTree {
 public:
  ProcessTree();
  ProcessTree(const ProcessTree&) = delete;
  ProcessTree& operator=(const ProcessTree&) = delete;
  ~ProcessTree();

  // The descendants that were started after this was made and are not yet reaped. Empty without /proc.
  std::set<pid_t> members() const;

 private:
  // Children inherited through exec, such as the `tee` of `tensorcall run ... 2> >(tee log)`.
  std::set<pid_t> bystanders_;
};

}  // namespace tensorcall::cli
