// Large groups of real processes.

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iostream>

#include "tests/resources/support.h"

namespace tensorcall::test {
namespace {

constexpr std::array kSizes = kSanitized ? std::array{2, 4, 16} : std::array{8, 32, 128};

// What rank 0 saw.
struct Report {
  Int size = 0;
  // Over TCP, which carries only the membership while calls use shared memory.
  Int writes = 0;
  Int bytes = 0;
  double join_s = 0;
  double calls_s = 0;
  double shutdown_s = 0;
};

// With no `transports`, the default ones.
Report run_crowd(int size, const std::string& transports, bool elastic = false) {
  const std::string path = testing::TempDir() + "tensorcall-crowd-" + std::to_string(::getpid());
  const Port port;
  std::vector<std::unique_ptr<Process>> ranks;
  for (int rank = 0; rank < size; ++rank) {
    Variables variables = variables_for(rank, size, port, transports);
    if (transports.empty()) variables.erase("TENSORCALL_TRANSPORTS");
    variables.insert(
        {{"SIZE", std::to_string(size)}, {"REPORT", path}, {"TENSORCALL_ELASTIC", elastic ? "1" : "0"}});
    ranks.push_back(std::make_unique<Process>(variables, "resources_crowd"));
  }
  for (int rank = 0; rank < size; ++rank) EXPECT_EQ(ranks[rank]->wait(), 0) << "rank " << rank;

  Report report{size};
  EXPECT_TRUE(std::ifstream(path) >> report.writes >> report.bytes >> report.join_s >> report.calls_s >>
              report.shutdown_s);
  std::filesystem::remove(path);
  std::cout << size << (elastic ? " elastic" : "") << " ranks: join " << report.join_s << " s, calls "
            << report.calls_s << " s, shutdown " << report.shutdown_s << " s; rank 0 wrote " << report.bytes
            << " bytes to TCP in " << report.writes << " writes\n";
  return report;
}

// Each rank needs the roster, which has every rank's name and addresses.
void expect_about_one_roster_each(const Report& report, Int bytes_per_pair) {
  const Int others = report.size - 1;
  EXPECT_GT(report.bytes, 200 * others);
  EXPECT_LT(report.bytes, bytes_per_pair * others * others + 2000 * others);
}

TEST(Crowd, JoinsCallsAllToAllAndShutsDownOverSharedMemoryWithAFewMessagesARank) {
  for (const int size : kSizes) {
    const Report report = run_crowd(size, "");
    expect_about_one_roster_each(report, 130);
    // Two for the handshake, the roster, the rounds of shutdown and its end, and a heartbeat every 7.5 s.
    const double heartbeats = (report.join_s + report.calls_s + report.shutdown_s) / 7.5;
    EXPECT_LE(report.writes, (size - 1) * (10 + heartbeats));
  }
}

TEST(Crowd, JoinsCallsAllToAllAndShutsDownOverTcp) {
  for (const int size : kSizes) EXPECT_GT(run_crowd(size, "tcp").writes, 2 * (size - 1));
}

// Each member hears of every other's coming and going, at most once each.
TEST(Crowd, JoinsAndLeavesAnElasticGroupWithAMessageAPair) {
  for (const int size : kSizes) {
    const Report report = run_crowd(size, "", true);
    expect_about_one_roster_each(report, 300);
    EXPECT_LE(report.writes, (size - 1) * (size + 10));
  }
}

}  // namespace
}  // namespace tensorcall::test
