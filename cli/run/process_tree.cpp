#include "cli/run/process_tree.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace tensorcall::cli {
namespace {

std::multimap<pid_t, pid_t> children_by_parent() {
  std::multimap<pid_t, pid_t> children;
  std::error_code error;
  // The /proc of another PID namespace numbers processes differently.
  if (std::filesystem::read_symlink("/proc/self", error) != std::to_string(getpid())) return children;

  for (const auto& entry : std::filesystem::directory_iterator("/proc", error)) {
    if (entry.path().filename().string().find_first_not_of("0123456789") != std::string::npos) continue;
    // "PID (NAME) STATE PARENT ...", where NAME may hold any character. Empty if the process just ended.
    std::string stat;
    std::getline(std::ifstream(entry.path() / "stat"), stat, '\0');
    std::istringstream fields(stat.substr(stat.rfind(')') + 1));
    char state = 0;
    pid_t parent = 0;
    if (fields >> state >> parent) children.emplace(parent, std::stoi(stat));
  }
  return children;
}

std::set<pid_t> descendants_except(const std::set<pid_t>& pruned) {
  const auto children = children_by_parent();
  std::set<pid_t> found;
  for (std::vector<pid_t> parents{getpid()}; !parents.empty();) {
    const auto [first, last] = children.equal_range(parents.back());
    parents.pop_back();
    for (auto child = first; child != last; ++child) {
      const pid_t pid = child->second;
      if (!pruned.contains(pid) && found.insert(pid).second) parents.push_back(pid);
    }
  }
  return found;
}

}  // namespace

void die_with(pid_t parent) noexcept {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // It may have ended before the request took effect.
  if (getppid() != parent) _exit(EXIT_FAILURE);
}

ProcessTree::ProcessTree() {
  // Every supervisor comes here, and without a child it need not read all of /proc.
  if (siginfo_t child{}; waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) == 0)
    bystanders_ = descendants_except({});
  prctl(PR_SET_CHILD_SUBREAPER, 1);
}

ProcessTree::~ProcessTree() { prctl(PR_SET_CHILD_SUBREAPER, 0); }

std::set<pid_t> ProcessTree::members() const { return descendants_except(bystanders_); }

}  // namespace tensorcall::cli
