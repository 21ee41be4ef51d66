// What Options::from_env makes of each launcher's variables. tests/python runs the real launchers.

#include <unistd.h>

#include "agents/config/validate_options.h"
#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

// As if these were the only variables.
Options launched_with(Variables variables, const Variables& others = {}) {
  variables.insert(others.begin(), others.end());
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    variables.try_emplace(std::string(text.substr(0, text.find('='))));
  }
  const ScopedVariables scoped(variables);
  return Options::from_env();
}

// What an agent works with.
Options settled(Variables variables, const Variables& others = {}) {
  return agents::checked(launched_with(std::move(variables), others));
}

const Variables kStep{{"SLURM_PROCID", "3"},
                      {"SLURM_NTASKS", "32"},
                      {"SLURM_STEP_NUM_TASKS", "8"},
                      {"SLURM_STEP_NUM_NODES", "4"},
                      {"SLURM_JOB_ID", "77"},
                      {"SLURM_STEP_ID", "0"},
                      {"SLURM_STEP_NODELIST", "dev[7-10]"}};

const Variables kMpirun{{"OMPI_COMM_WORLD_RANK", "1"},
                        {"OMPI_COMM_WORLD_SIZE", "4"},
                        {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"},
                        {"PMIX_NAMESPACE", "861798401"}};

TEST(Slurm, TheStepGivesTheWorldSize) {
  EXPECT_EQ(launched_with(kStep).rank, 3);
  EXPECT_EQ(launched_with(kStep).world_size, 8);
}

TEST(Slurm, RankZeroIsOnTheFirstNodeOfTheStep) {
  for (const auto& [list, host] : Variables{{"dev[7-10]", "dev7"},
                                            {"a[01-03,7]b", "a01b"},
                                            {"a[007,9-11],b[1-2]", "a007"},
                                            {"n1,n2", "n1"},
                                            {"login,n[1-2]", "login"},
                                            {"rack[2-3]-n[08-16].site_a", "rack2-n08.site_a"},
                                            {" gpu-[5] \n", "gpu-5"}}) {
    EXPECT_EQ(settled({{"SLURM_STEP_NODELIST", list}}, kStep).master_addr, host) << list;
  }
}

TEST(Slurm, AMalformedNodeListIsExplainedUnlessMasterAddrIsSet) {
  for (const char* list :
       {"dev[7-10", "dev7]", "dev[]", "dev[a-c]", "dev[7-]", "dev[1,]", "d[[1]]", ",n1", "(null)"}) {
    EXPECT_FAILS(UsageError, "SLURM_STEP_NODELIST", settled({{"SLURM_STEP_NODELIST", list}}, kStep)) << list;
    EXPECT_EQ(settled({{"SLURM_STEP_NODELIST", list}, {"MASTER_ADDR", "head"}}, kStep).master_addr, "head");
  }
}

TEST(Slurm, AStepOnOneNodeStaysOnLoopback) {
  EXPECT_EQ(settled({{"SLURM_STEP_NODELIST", "dev7"}, {"SLURM_STEP_NUM_NODES", "1"}}, kStep).master_addr,
            "127.0.0.1");
}

TEST(Slurm, JobsAndStepsHaveIdsOfTheirOwn) {
  EXPECT_EQ(settled({{"SLURM_PROCID", "0"}}, kStep).job_id, settled(kStep).job_id);
  EXPECT_NE(settled({{"SLURM_JOB_ID", "78"}}, kStep).job_id, settled(kStep).job_id);
  EXPECT_NE(settled({{"SLURM_STEP_ID", "1"}}, kStep).job_id, settled(kStep).job_id);
  EXPECT_NE(settled({{"SLURM_JOB_ID", "7"}, {"SLURM_STEP_ID", "70"}}, kStep).job_id, settled(kStep).job_id);
}

TEST(Slurm, SrunIsRecognisedBehindItsPmiVariables) {
  const Options options = settled({{"PMI_RANK", "3"}, {"PMI_SIZE", "8"}}, kStep);
  EXPECT_EQ(options.master_addr, "dev7");
  EXPECT_EQ(options.job_id, settled(kStep).job_id);
}

// Ranks on mpirun's own node are outside the step that its daemons run in, so nothing of a step may count.
TEST(Slurm, LeavesNoTraceUnderAnInnerLauncher) {
  for (const Variables& inner : {kMpirun, Variables{{"RANK", "1"}, {"WORLD_SIZE", "4"}},
                                 Variables{{"PMI_RANK", "1"}, {"PMI_SIZE", "8"}, {"MPI_LOCALNRANKS", "8"}}}) {
    const Options nested = settled(inner, kStep);
    const Options alone = settled(inner);
    EXPECT_EQ(std::tie(nested.rank, nested.world_size, nested.master_addr, nested.job_id),
              std::tie(alone.rank, alone.world_size, alone.master_addr, alone.job_id));
  }
}

TEST(Slurm, AHeterogeneousStepBeginsWithItsFirstComponent) {
  const Variables components{{"SLURM_HET_SIZE", "3"},
                             {"SLURM_JOB_NODELIST_HET_GROUP_0", "gpu[08-10]"},
                             {"SLURM_JOB_NODELIST_HET_GROUP_1", "mem1"},
                             {"SLURM_JOB_NODELIST_HET_GROUP_2", "cpu[1-2]"}};
  for (const auto& [list, host] : Variables{{"cpu[1-2],gpu[08-10],mem1", "gpu08"},
                                            {"cpu1,gpu10", "gpu10"},
                                            {"cpu[1-2],mem1", "mem1"},
                                            {"cpu[1-2]", "cpu1"}}) {
    Variables step = kStep;
    step["SLURM_STEP_NODELIST"] = list;
    EXPECT_EQ(settled(step, components).master_addr, host) << list;
  }
}

TEST(Slurm, AnElasticAgentInABatchScriptHasOnlyTheRankThatItsProgramGives) {
  for (const int rank : {-1, 0}) {
    Options options = launched_with({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "1"}, {"SLURM_JOB_ID", "7"}});
    options.elastic = true;
    if (rank == 0) options.rank = rank;
    EXPECT_EQ(agents::checked(options).rank, rank);
    EXPECT_EQ(agents::checked(options).job_id, "");
  }
}

TEST(Launchers, AFirstTaskNeverFoundsAnElasticGroupByAccident) {
  for (const auto& [first, job] :
       {std::pair("SLURM_PROCID", kStep), std::pair("OMPI_COMM_WORLD_RANK", kMpirun)}) {
    Options unclear = launched_with({{first, "0"}}, job);
    unclear.elastic = true;
    EXPECT_FAILS(UsageError, "Set TENSORCALL_ELASTIC=1", agents::checked(unclear));
    Options advised = launched_with({{first, "0"}, {"TENSORCALL_ELASTIC", "1"}}, job);
    EXPECT_EQ(agents::checked(advised).rank, -1);
    EXPECT_EQ(agents::checked(advised).job_id, "");
    advised.rank = 0;
    EXPECT_EQ(agents::checked(advised).rank, 0);
  }
}

TEST(Launchers, OneThatRunsInsideATaskKeepsItsGroupOfOne) {
  const Variables alone{{"RANK", "0"}, {"WORLD_SIZE", "1"}};
  EXPECT_EQ(settled(alone, kMpirun).world_size, 4);
  Variables inner = alone;
  inner["LOCAL_WORLD_SIZE"] = "1";
  EXPECT_EQ(settled(inner, kMpirun).world_size, 1);
}

TEST(Mpi, JobsHaveIdsOfTheirOwn) {
  EXPECT_NE(settled({{"PMIX_NAMESPACE", "861798402"}}, kMpirun).job_id, settled(kMpirun).job_id);
}

TEST(Launchers, AGroupOfAnotherSizeIsLeftAlone) {
  for (Options options :
       {launched_with(kStep), launched_with({{"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}}, kMpirun)}) {
    options.rank = 0;
    options.world_size = 2;
    EXPECT_EQ(agents::checked(options).master_addr, "127.0.0.1");
    EXPECT_EQ(agents::checked(options).job_id, options.job_id);
  }
  EXPECT_EQ(settled({{"MASTER_PORT", "5000"}}, kMpirun).job_id, "");
}

TEST(Launchers, AFileJoinsRanksOfDifferentJobs) {
  const Variables file{
      {"TENSORCALL_RENDEZVOUS_FILE", "meet"}, {"SLURM_JOB_ID", "78"}, {"MASTER_PORT", "5000"}};
  const Options one = settled(file, kStep);
  const Options other = settled({{"TENSORCALL_RENDEZVOUS_FILE", "meet"}}, kMpirun);
  EXPECT_EQ(std::tie(one.master_port, one.job_id), std::tie(other.master_port, other.job_id));
}

TEST(Mpi, AcrossMachinesItSaysWhatToSet) {
  EXPECT_NO_THROW(Agent agent(launched_with(kMpirun)));
  Variables spread = kMpirun;
  spread["OMPI_COMM_WORLD_LOCAL_SIZE"] = "2";
  for (const Variables& job : {spread, {{"PMI_RANK", "1"}, {"PMI_SIZE", "4"}, {"MPI_LOCALNRANKS", "2"}}}) {
    EXPECT_FAILS(UsageError, "Set MASTER_ADDR", Agent agent(launched_with(job)));
    EXPECT_NO_THROW(Agent agent(launched_with({{"MASTER_ADDR", "node0"}}, job)));
    EXPECT_NO_THROW(Agent agent(launched_with({{"TENSORCALL_RENDEZVOUS_FILE", "meet"}}, job)));
  }
}

TEST(Torchrun, NodesThatCountedDifferentRestartsShareAJobId) {
  const Variables job{{"RANK", "0"}, {"GROUP_WORLD_SIZE", "2"}, {"TORCHELASTIC_RUN_ID", "a"}};
  EXPECT_EQ(launched_with({{"TORCHELASTIC_RESTART_COUNT", "0"}}, job).job_id,
            launched_with({{"TORCHELASTIC_RESTART_COUNT", "1"}}, job).job_id);
  EXPECT_NE(launched_with({{"TORCHELASTIC_RUN_ID", "b"}}, job).job_id, launched_with(job).job_id);
}

TEST(NetworkVariables, AreReadAsUsersTypeThem) {
  const Options options = launched_with({{"TENSORCALL_PORT_RANGE", " 40000 - 40100\n"},
                                         {"TENSORCALL_NETWORK_INTERFACE", "lo "},
                                         {"TENSORCALL_RENDEZVOUS_FILE", " /shared/My Job\n"}});
  EXPECT_EQ(options.port_range.first, 40000);
  EXPECT_EQ(options.port_range.last, 40100);
  EXPECT_EQ(options.network_interface, "lo");
  EXPECT_EQ(options.rendezvous_file, "/shared/My Job");
  EXPECT_EQ(launched_with({{"TENSORCALL_PORT_RANGE", "40000"}}).port_range.last, 40000);
}

TEST(NetworkVariables, MistakesNameTheVariable) {
  for (const char* range :
       {"40100-40000", "0-10", "1-65536", "40000-", "-5", "1-2-3", "40000:40100", "any"}) {
    EXPECT_FAILS(UsageError, "TENSORCALL_PORT_RANGE",
                 Agent agent(launched_with({{"TENSORCALL_PORT_RANGE", range}}, kMpirun)))
        << range;
  }
  const Options options = launched_with({{"TENSORCALL_NETWORK_INTERFACE", "eht0"}}, kMpirun);
  EXPECT_THAT([&] { Agent agent(options); }, testing::ThrowsMessage<UsageError>(testing::ContainsRegex(
                                                 "TENSORCALL_NETWORK_INTERFACE.*'eht0'.*are:.* lo")));
}

}  // namespace
}  // namespace tensorcall::test
