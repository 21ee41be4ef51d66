// `tensorcall bench` as a user runs it, and the checks that keep an echo honest.
#include <sys/wait.h>

#include <cstdio>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "cli/bench/duration.h"
#include "cli/bench/echo.h"
#include "cli/bench/size.h"
#include "cli/bench/work.h"

namespace tensorcall {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

const std::string kCommand = "'" TENSORCALL_COMMAND "'";

struct Outcome {
  int status = 0;
  std::string output;
};

Outcome shell(const std::string& command) {
  std::FILE* pipe = ::popen(command.c_str(), "r");
  if (pipe == nullptr) throw std::runtime_error("cannot run " + command);
  std::string output;
  for (int c = std::fgetc(pipe); c != EOF; c = std::fgetc(pipe)) output += static_cast<char>(c);
  const int status = ::pclose(pipe);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, output};
}

// Checks every line's shape, and returns its transport and size.
std::vector<std::pair<std::string, std::size_t>> rows_of(const std::string& command) {
  const Outcome outcome = shell(command);
  EXPECT_EQ(outcome.status, 0);
  std::vector<std::pair<std::string, std::size_t>> rows;
  std::istringstream lines(outcome.output);
  for (std::string line; std::getline(lines, line);) {
    const auto row = nlohmann::json::parse(line);
    EXPECT_EQ(row.size(), 4U) << line;
    EXPECT_GT(row.at("p50_us").get<double>(), 0) << line;
    EXPECT_GE(row.at("p99_us").get<double>(), row.at("p50_us").get<double>()) << line;
    rows.emplace_back(row.at("transport"), row.at("bytes"));
  }
  return rows;
}

TEST(BenchCommand, PrintsOneObjectForEachSize) {
  EXPECT_THAT(rows_of(kCommand + " bench --transport tcp --bytes 0 3,1MiB --json"),
              ElementsAre(Pair("tcp", 0), Pair("tcp", 3), Pair("tcp", 1 << 20)));
}

TEST(BenchCommand, MeasuresEachTransportUnlessOneIsNamed) {
  EXPECT_THAT(rows_of(kCommand + " bench --bytes 8 --json"), ElementsAre(Pair("shm", 8), Pair("tcp", 8)));
}

#ifdef TENSORCALL_HAS_UCX
TEST(BenchCommand, MeasuresUcxIfItIsNamed) {
  EXPECT_THAT(rows_of(kCommand + " bench --transport ucx --bytes 8 --json"), ElementsAre(Pair("ucx", 8)));
}
#endif

TEST(BenchCommand, PrefersItsFlagToTheEnvironment) {
  EXPECT_THAT(rows_of("TENSORCALL_TRANSPORTS=tcp " + kCommand + " bench --transport shm --bytes 8 --json"),
              ElementsAre(Pair("shm", 8)));
}

TEST(BenchCommand, UsesALaunchersRanksInsteadOfStartingItsOwn) {
  EXPECT_THAT(rows_of(kCommand + " run -n 3 " + kCommand + " bench --bytes 4K --json"),
              ElementsAre(Pair("shm", 4096), Pair("tcp", 4096)));
}

TEST(BenchCommand, PrintsATableForPeople) {
  const Outcome outcome = shell(kCommand + " bench --transport shm --bytes 4096");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.output,
              AllOf(HasSubstr("p50"), HasSubstr("p99"), HasSubstr("shm"), HasSubstr("4 KiB")));
}

TEST(BenchCommand, NamesABadValueOnStandardError) {
  for (const auto& [flag, value] :
       {std::pair{"--bytes", "4X"}, {"--bytes", "-8"}, {"--transport", "pigeon"}}) {
    const Outcome outcome = shell(kCommand + " bench " + flag + "=" + value + " 2>&1 >/dev/null");
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.output, AllOf(HasSubstr(flag), HasSubstr(value)));
  }
}

TEST(BenchCommand, TrainsASparseTable) {
  const auto [status, output] = shell(kCommand + " bench sparse --rows 100000 --seconds 0.01 --json");
  ASSERT_EQ(status, 0) << output;
  const auto report = nlohmann::json::parse(output);
  EXPECT_EQ(report["table_bytes"], 3'200'000);
  EXPECT_GT(report["steps_per_s"], 0);
  EXPECT_LT(report["last_loss"], report["first_loss"]);
  EXPECT_EQ(shell(kCommand + " bench --bytes 8 sparse 2>&1").status, 2);
}

const std::string kCallers = kCommand + " bench callers --seconds 0.01 ";

// Checks what holds for every line, however fast the machine is, and returns its transport and callers.
std::vector<std::pair<std::string, int>> curve_of(const std::string& command, bool sleeps, bool computes) {
  const Outcome outcome = shell(command + " --json");
  EXPECT_EQ(outcome.status, 0);
  std::vector<std::pair<std::string, int>> rows;
  std::istringstream lines(outcome.output);
  for (std::string line; std::getline(lines, line);) {
    const auto row = nlohmann::json::parse(line);
    EXPECT_GT(row.at("calls_per_s").get<double>(), 0) << line;
    EXPECT_LE(row.at("least_percent").get<double>(), 100) << line;
    EXPECT_EQ(row.at("handlers_at_once").get<double>() > 0, sleeps || computes) << line;
    EXPECT_EQ(row.at("handler_cores").get<double>() > 0, computes) << line;
    rows.emplace_back(row.at("transport"), row.at("callers"));
  }
  return rows;
}

TEST(BenchCallers, MeasuresEachNumberOverEachTransport) {
  EXPECT_THAT(curve_of(kCallers + "--callers 3,1", false, false),
              ElementsAre(Pair("shm", 3), Pair("shm", 1), Pair("tcp", 3), Pair("tcp", 1)));
}

TEST(BenchCallers, TellsHandlersThatSleepFromThoseThatCompute) {
  const std::string command = kCallers + "--callers 2 --transport tcp ";
  EXPECT_THAT(curve_of(command + "--sleep 2ms", true, false), ElementsAre(Pair("tcp", 2)));
  EXPECT_THAT(curve_of(command + "--compute 2ms", false, true), ElementsAre(Pair("tcp", 2)));
}

TEST(BenchCallers, UsesAllOfALaunchersRanksAndSaysIfTheyAreTooFew) {
  const std::string launched = kCommand + " run -n 4 " + kCallers + "--transport shm";
  EXPECT_THAT(curve_of(launched, false, false), ElementsAre(Pair("shm", 1), Pair("shm", 2), Pair("shm", 3)));
  const Outcome outcome = shell(launched + " --callers 4 2>&1");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.output, HasSubstr("take 5 ranks, but this job has 4"));
}

TEST(BenchCallers, NamesABadOption) {
  for (const auto& [options, named] : {std::pair{"--sleep 50", "50us"},
                                       {"--callers 0", "--callers"},
                                       {"--sleep 1ms --compute 1ms", "--compute"}}) {
    const Outcome outcome = shell(kCallers + options + " 2>&1 >/dev/null");
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.output, HasSubstr(named));
  }
}

TEST(BenchDuration, ReadsEachUnitAndRefusesAnythingElse) {
  for (const char* text : {"50us", "50 us", "50US", "50\u00b5s", "0.05ms", "50000ns", "5e-5s"})
    EXPECT_DOUBLE_EQ(cli::parse_duration(text).count(), 50e-6) << text;
  EXPECT_EQ(cli::parse_duration("0").count(), 0);
  for (const char* text : {"", "50", "us", "-1ms", "nan s", "inf s", "1min", "11s"})
    EXPECT_THROW(cli::parse_duration(text), std::invalid_argument) << text;
}

TEST(BenchWork, AddsUpTheWorkOfAllThreads) {
  using std::chrono::milliseconds;
  bench::WorkAccount account;
  account.perform({});
  EXPECT_EQ(account.read().elapsed.count(), 0);
  {
    const std::jthread other([&] { account.perform({.sleep = milliseconds(2)}); });
    account.perform({.sleep = milliseconds(2)});
  }
  EXPECT_GE(account.read().elapsed, milliseconds(4));
  EXPECT_EQ(account.read().computed.count(), 0);
  account.perform({.compute = milliseconds(2)});
  EXPECT_GE(account.read().computed, milliseconds(2));
}

TEST(BenchSize, ReadsUnitsAsPowersOf1024) {
  EXPECT_EQ(cli::parse_size("8"), 8U);
  EXPECT_EQ(cli::parse_size("8B"), 8U);
  EXPECT_EQ(cli::parse_size("4K"), 4096U);
  EXPECT_EQ(cli::parse_size("4kb"), 4096U);
  EXPECT_EQ(cli::parse_size("1MiB"), 1U << 20);
  EXPECT_EQ(cli::parse_size("5G"), std::size_t{5} << 30);
}

TEST(BenchSize, RefusesAnythingElse) {
  for (const char* text :
       {"", "K", "-1", "1.5M", "4Ki", "4KK", "0x10", "9G", "17179869184G", "99999999999999999999"}) {
    EXPECT_THROW(cli::parse_size(text), std::invalid_argument) << text;
  }
}

// Runs a short echo in which `tamper` may change each reply.
template <class Tamper>
bench::Latency echo(Tamper tamper) {
  std::vector<std::byte> request(1001);
  bench::EchoRun run(bench::Seconds(0));
  for (int call = 0; run.start(request); ++call) {
    std::vector<std::byte> reply(request.size());
    bench::answer_echo(request, reply);
    tamper(call, request, reply);
    run.stop(reply);
  }
  return run.latency();
}

TEST(BenchEcho, SamplesSeveralCallsHoweverLittleTimeItHas) {
  EXPECT_GT(echo([](int, auto&, auto&) {}).calls, 1U);
}

TEST(BenchEcho, RefusesTheRequestAsItsOwnReply) {
  EXPECT_THROW(echo([](int, auto& request, auto& reply) { reply = request; }), std::runtime_error);
}

TEST(BenchEcho, RefusesAShortReply) {
  EXPECT_THROW(echo([](int, auto&, auto& reply) { reply.pop_back(); }), std::runtime_error);
}

TEST(BenchEcho, FindsDamageThatBeginsOnlyOnceItIsWarm) {
  const auto damage = [](int call, auto&, auto& reply) {
    if (call > 2) reply.back() ^= std::byte{1};
  };
  EXPECT_THROW(echo(damage), std::runtime_error);
}

}  // namespace
}  // namespace tensorcall
