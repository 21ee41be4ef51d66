// Groups of agents in this process, ranks in other processes, and ways to wait for them.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <typeinfo>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <tensorcall/tensorcall.h>

namespace tensorcall::test {

using namespace std::chrono_literals;
using Agent = ProcessGroupAgent;
using Int = std::int64_t;
using Variables = std::map<std::string, std::string>;

// How long a test waits for something that should happen, before it fails instead of hanging.
inline constexpr Duration kWaitLimit = 30s;
// For timeouts that are meant to pass.
inline constexpr Duration kBrief = 30ms;
// Too many floats for a ring or a socket to hold.
inline constexpr Int kLarge = Int{4} << 20;

bool eventually(const std::function<bool()>& condition);
// Runs `work` for 0 to `count` - 1, each on a thread. An exception fails the test.
void in_parallel(int count, const std::function<void(int)>& work);
testing::AssertionResult fails(const std::type_info& type, const std::string& text,
                               const std::function<void()>& action);
// The statement must throw exactly `Type`, with `text` in the message.
#define EXPECT_FAILS(Type, text, ...) EXPECT_TRUE(fails(typeid(Type), text, [&] { __VA_ARGS__; }))

// The same, and the error must say so about the handler.
testing::AssertionResult fails(const std::type_info& type, const std::string& text, bool may_have_run,
                               const std::function<void()>& action);
#define EXPECT_NOT_RUN(Type, text, ...) EXPECT_TRUE(fails(typeid(Type), text, false, [&] { __VA_ARGS__; }))
#define EXPECT_MAY_HAVE_RUN(Type, text, ...) \
  EXPECT_TRUE(fails(typeid(Type), text, true, [&] { __VA_ARGS__; }))

// Ends every connection of this process behind its owner's back, as a network can.
void reset_connections();

// Floats whose values depend on their index and on `seed`.
Tensor pattern(Int size, int seed = 0);
void fill(const Tensor& tensor, int seed);
bool has_pattern(const Tensor& tensor, Int size, int seed = 0);
// Requests and results.
std::uint64_t messages(const PeerStats::Direction& direction);

// Blocks handlers where the library cannot see it.
class Gate {
 public:
  void pass();
  void open();
  int arrivals() const { return arrivals_; }
  bool await_arrivals(int count) const;

 private:
  std::mutex mutex_;
  std::condition_variable opened_;
  bool open_ = false;
  std::atomic<int> arrivals_{0};
};

// Keeps a loopback port from other programs. An agent can still listen on it, unless `occupy` was called.
class Port {
 public:
  explicit Port(int wanted = 0);
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port();

  // 0 if the wanted port is taken.
  int number() const { return number_; }
  // Listens, and never says anything.
  void occupy() const;

 private:
  int socket_;
  int number_ = 0;
};

Options options_for(int rank, int world_size, const Port& port, const std::string& transport = "tcp");

// Sets variables, and puts them back. Only while no other thread runs.
class ScopedVariables {
 public:
  // An empty value unsets.
  explicit ScopedVariables(const Variables& variables);
  ScopedVariables(const ScopedVariables&) = delete;
  ScopedVariables& operator=(const ScopedVariables&) = delete;
  ~ScopedVariables();

 private:
  Variables before_;
};

// Joined agents that each serve "echo". Declare it after whatever its handlers refer to.
class Cluster {
 public:
  Cluster(int size, const std::string& transport, const std::function<void(Options&)>& adjust = {});
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  // Shuts down gracefully, so that every test also proves that it left no call or credit unaccounted for.
  ~Cluster();

  Agent& operator[](int rank) { return *agents_.at(rank); }
  void shutdown();
  void destroy(int rank) { agents_.at(rank).reset(); }
  // The warnings of all ranks.
  std::string log();

 private:
  Port port_;
  std::mutex mutex_;
  std::string log_;
  std::vector<std::unique_ptr<Agent>> agents_;
};

// What `options_for` sets, for a Process.
Variables variables_for(int rank, int world_size, const Port& port, const std::string& transport = "tcp");

// A run of a program beside this one, by default peer.cpp. It sees only these variables of a launcher's.
class Process {
 public:
  explicit Process(const Variables& variables, const std::string& name = "agents_peer");
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() { kill(); }

  pid_t id() const { return id_; }
  void stop() const;
  void resume() const;
  void kill();
  // Returns the status of waitpid, which is 0 for success.
  int wait();

 private:
  pid_t id_ = 0;
};

// A joined group with rank 0 here and each other rank in a process of its own.
class Job {
  Port port_;
  std::vector<std::unique_ptr<Process>> processes_;

 public:
  // `adjust` is for rank 0, and `variables` are for the others.
  Job(int size, const std::string& transport, const std::function<void(Options&)>& adjust = {},
      const Variables& variables = {}, const std::string& program = "agents_peer");
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() { shutdown(); }

  Process& process(int rank) { return *processes_.at(rank - 1); }
  // Expects the processes that were not killed to succeed.
  void shutdown();

  Agent agent;
};

// Memory that crashes whoever reads it after the destructor. Untouched pages cost nothing.
class Mapping {
 public:
  explicit Mapping(Int floats);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  Tensor view() const { return Tensor::view(data_, {floats_}); }

 private:
  Int floats_;
  float* data_;
};

using OnEachTransport = testing::TestWithParam<std::string>;
// Those that every suite runs on. TENSORCALL_TEST_TRANSPORT names one to take their place.
std::vector<std::string> tested_transports();
inline const std::vector<std::string> kTransports = tested_transports();
#define RUN_ON_EACH_TRANSPORT(Suite)                                \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(kTransports), \
                           [](const auto& transport) { return transport.param; })

}  // namespace tensorcall::test
