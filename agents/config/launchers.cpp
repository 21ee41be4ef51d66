#include "agents/config/launchers.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

#include <fmt/format.h>

#include <tensorcall/error.h>

#include "agents/config/addresses.h"
#include "agents/config/slurm_hosts.h"
#include "agents/config/variables.h"

namespace tensorcall::agents {
namespace {

using variables::is_set;
using variables::text_of;

int number_in(const char* name, int otherwise = -1) {
  variables::read(name, otherwise);
  return otherwise;
}

std::string id_from(const char* name) { return is_set(name) ? text_of(name) + ";" : ""; }

// Also `tensorcall run`, and ranks that are started by hand.
void read_torchrun(Options& options) {
  detail::LauncherHints& hints = options.launcher_hints;
  options.rank = number_in("RANK");
  hints.world_size = number_in("WORLD_SIZE");
  hints.is_on_one_machine = hints.world_size > 0 && hints.local_world_size == hints.world_size;
  options.job_id = id_from("TORCHELASTIC_RUN_ID");
  // Each node counts only the restarts that it caused, so the counts of several nodes drift apart.
  if (number_in("GROUP_WORLD_SIZE", 1) == 1) options.job_id += id_from("TORCHELASTIC_RESTART_COUNT");
  // It names the machine even if the job has no other.
  if (hints.is_on_one_machine && is_set("TORCHELASTIC_RUN_ID") && !names_loopback(options.master_addr))
    hints.master_addr = kLoopback;
}

// No MPI launcher names rank 0's host. That is not yet an error: the program may still set it.
void read_mpi(const char* rank, const char* size, const char* local_size, detail::LauncherHints& hints) {
  hints.rank = number_in(rank);
  hints.world_size = number_in(size);
  const int ranks_here = number_in(local_size);
  hints.is_on_one_machine = ranks_here > 0 && ranks_here == hints.world_size;
  if (ranks_here > 0 && ranks_here < hints.world_size && !is_set("MASTER_ADDR")) hints.master_addr = "";
}

pid_t parent_of(pid_t process) {
  std::ifstream status(fmt::format("/proc/{}/status", process));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("PPid:")) return std::stoi(line.substr(5));
  }
  return 0;
}

// MPICH has no variable that tells jobs apart. But every rank descends from a proxy, whose arguments have the
// port of the job's mpiexec.
std::string id_of_mpich_job() {
  for (pid_t process = ::getppid(); process > 1; process = parent_of(process)) {
    std::ifstream arguments(fmt::format("/proc/{}/cmdline", process));
    std::string word;
    if (!std::getline(arguments, word, '\0') || !word.ends_with("hydra_pmi_proxy")) continue;
    while (std::getline(arguments, word, '\0')) {
      if (word == "--control-port" && std::getline(arguments, word, '\0'))
        return word.substr(word.rfind(':') + 1);
    }
  }
  return {};
}

// Slurm sorts the hosts of a heterogeneous step by name, but numbers its tasks component by component.
std::string host_of_task_zero(const std::vector<std::string>& step) {
  for (int component = 0; component < number_in("SLURM_HET_SIZE"); ++component) {
    // srun sets only the older name, unless it runs within an allocation.
    for (const char* kind : {"HET", "PACK"}) {
      const std::vector<std::string> hosts =
          hosts_in(text_of(fmt::format("SLURM_JOB_NODELIST_{}_GROUP_{}", kind, component).c_str()));
      if (const auto first = std::ranges::find_first_of(hosts, step); first != hosts.end()) return *first;
    }
  }
  return step.front();
}

// A batch script and salloc's shell have the number 0 too, however many tasks the job has.
bool is_slurm_script() {
  constexpr const char* kInteractiveStep = "4294967290";
  return text_of("SLURM_PROCID") == "0" && !is_set("SLURM_STEP_NUM_TASKS") &&
         (!is_set("SLURM_STEP_ID") || text_of("SLURM_STEP_ID") == kInteractiveStep);
}

void read_slurm(detail::LauncherHints& hints) {
  hints.world_size = number_in("SLURM_STEP_NUM_TASKS", number_in("SLURM_NTASKS"));
  if (is_slurm_script()) {
    hints.advice = "A batch script runs only once, so start the program with srun there";
    return;
  }
  hints.rank = number_in("SLURM_PROCID");
  if (is_set("SLURM_STEP_NUM_TASKS")) {
    hints.job_id = id_from("SLURM_JOB_ID");
    hints.step_id = id_from("SLURM_STEP_ID");
  }
  hints.is_on_one_machine = text_of("SLURM_STEP_NUM_NODES") == "1";
  const std::string nodes = text_of("SLURM_STEP_NODELIST");
  if (nodes.empty() || hints.is_on_one_machine || is_set("MASTER_ADDR")) return;
  const std::vector<std::string> hosts = hosts_in(nodes);
  if (hosts.empty()) {
    throw UsageError(
        fmt::format("SLURM_STEP_NODELIST is '{}', which is not a list of hosts such as dev[7-10]. Set "
                    "MASTER_ADDR to rank 0's host",
                    nodes));
  }
  hints.master_addr = host_of_task_zero(hosts);
  // Only task 0 can tell that it has been put elsewhere, where the others will never look for it.
  if (hints.rank == 0 && is_set("SLURMD_NODENAME") && text_of("SLURMD_NODENAME") != hints.master_addr)
    hints.master_addr = "";
}

// `srun --mpi=pmi2` sets PMI's variables too, and its own tell more. MPICH's launcher, which may itself be a
// step, always says how many ranks are local.
bool pmi_is_from_srun() {
  return is_set("SLURM_STEP_NUM_TASKS") && text_of("SLURM_STEP_NUM_TASKS") == text_of("PMI_SIZE") &&
         !is_set("MPI_LOCALNRANKS");
}

// Innermost first, since MPI may run under Slurm. Returns false if neither has started this process.
bool read_mpi_or_slurm(detail::LauncherHints& hints) {
  if (is_set("OMPI_COMM_WORLD_RANK")) {
    read_mpi("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", hints);
    hints.job_id = text_of("PMIX_NAMESPACE");
  } else if (is_set("PMI_RANK") && !pmi_is_from_srun()) {
    read_mpi("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", hints);
    hints.job_id = id_of_mpich_job();
  } else if (is_set("PMI_ID") && is_set("MPI_LOCALNRANKS")) {
    read_mpi("PMI_ID", "WORLD_SIZE", "MPI_LOCALNRANKS", hints);
    hints.job_id = id_of_mpich_job();
    hints.advice = "With -pmi-port, mpiexec does not tell it: drop that flag, or set WORLD_SIZE";
  } else if (is_set("SLURM_PROCID")) {
    read_slurm(hints);
  } else {
    return false;
  }
  return true;
}

bool is_one_of_several_tasks() {
  return std::ranges::any_of(
      std::array{"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_NUM_TASKS"},
      [](const char* name) { return number_in(name) > 1; });
}

// A pod of one has these values for all its processes, and an mpirun or srun inside it passes them on. The
// launchers that set RANK inside a task also set LOCAL_WORLD_SIZE.
bool rank_is_inherited() {
  return number_in("RANK") == 0 && number_in("WORLD_SIZE") == 1 && !is_set("LOCAL_WORLD_SIZE") &&
         is_one_of_several_tasks();
}

void settle_rank(Options& options) {
  const detail::LauncherHints& hints = options.launcher_hints;
  if (!options.elastic) {
    if (options.rank == -1) options.rank = hints.rank;
    if (options.rank == -1 && options.world_size == 1 && !hints.advice.empty()) options.rank = 0;
  } else if (options.rank == 0 && hints.rank == 0 && hints.has_set_rank) {
    // In C++, nothing shows whether the program has set the rank since `from_env` did.
    throw UsageError(
        "this elastic agent has rank 0, and would found a group, but that may only be its number under Slurm "
        "or MPI. Set TENSORCALL_ELASTIC=1, so that from_env takes no rank from them");
  }
}

// The id keeps the tasks of one launch to themselves, so it is right only for a group that is that launch.
std::string job_id_of(const Options& options) {
  const detail::LauncherHints& hints = options.launcher_hints;
  if (options.elastic || options.world_size != hints.world_size) return {};
  if (hints.step_id.empty()) return options.master_port == Options().master_port ? hints.job_id : "";
  // A program that names its rank and its port, as PyTorch's do, may pair the tasks of different steps.
  return hints.rank == -1 && hints.has_master_port ? hints.job_id : hints.job_id + hints.step_id;
}

}  // namespace

void read_launcher(Options& options) {
  detail::LauncherHints& hints = options.launcher_hints;
  hints.local_rank = number_in("LOCAL_RANK");
  hints.local_world_size = number_in("LOCAL_WORLD_SIZE");
  hints.given_master_addr = text_of("MASTER_ADDR");
  hints.has_master_port = is_set("MASTER_PORT");
  // Without any launcher, the program may set the rank itself.
  if ((is_set("RANK") && !rank_is_inherited()) || !read_mpi_or_slurm(hints)) {
    read_torchrun(options);
    if (is_set("RANK") && is_set("WORLD_SIZE") && !is_set("LOCAL_WORLD_SIZE") && is_one_of_several_tasks())
      hints.advice = "If mpirun or srun has only passed RANK on, unset it and WORLD_SIZE before them";
  } else if (!options.elastic) {
    // The number of an elastic member's task would say nothing about its place in the group.
    options.rank = hints.rank;
    hints.has_set_rank = true;
  }
  options.world_size = hints.world_size;
}

void apply_hints(Options& options) {
  settle_rank(options);
  const detail::LauncherHints& hints = options.launcher_hints;
  if (options.job_id.empty()) options.job_id = job_id_of(options);
  const bool is_open = options.master_addr ==
                       (hints.given_master_addr.empty() ? Options().master_addr : hints.given_master_addr);
  // An elastic group may begin with this launch, but need not stay on its machine.
  const bool applies = options.elastic ? !hints.is_on_one_machine : options.world_size == hints.world_size;
  if (hints.master_addr && is_open && applies) options.master_addr = *hints.master_addr;
}

bool is_launched_on_one_machine(const Options& options) {
  const detail::LauncherHints& hints = options.launcher_hints;
  // A single task is no sign of where the other members of an elastic group are.
  return hints.is_on_one_machine &&
         (options.elastic ? hints.world_size > 1 : options.world_size <= hints.world_size);
}

// Innermost first, as for the rank.
int rank_on_this_machine() {
  if (is_set("LOCAL_RANK") && !rank_is_inherited()) return number_in("LOCAL_RANK");
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"}) {
    if (is_set(name)) return number_in(name);
  }
  return 0;
}

std::string advice_on_launcher(const Options& options) {
  const std::string& advice = options.launcher_hints.advice;
  return advice.empty() ? "" : ". " + advice;
}

}  // namespace tensorcall::agents
