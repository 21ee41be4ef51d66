// `tensorcall bench` as a user runs it, and the checks that keep an echo honest.
#include <sys/wait.h>

#include <cstdio>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "cli/bench/echo.h"
#include "cli/bench/size.h"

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
