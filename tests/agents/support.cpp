#include "tests/agents/support.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <numeric>
#include <thread>

namespace tensorcall::test {
namespace {

constexpr const char* kToken = "the tests' secret";
// A prime, so that a chunk in the wrong place shows.
constexpr Int kPeriod = 1021;

// The tests are not optimised, so they fill and compare a period at a time.
std::vector<float> one_period(int seed) {
  std::vector<float> period(kPeriod);
  std::iota(period.begin(), period.end(), static_cast<float>(seed));
  return period;
}

void set(const std::string& name, const std::string& value) {
  value.empty() ? ::unsetenv(name.c_str()) : ::setenv(name.c_str(), value.c_str(), 1);
}

Options adjusted(Options options, const std::function<void(Options&)>& adjust) {
  if (adjust) adjust(options);
  return options;
}

}  // namespace

std::vector<std::string> tested_transports() {
  if (const char* only = std::getenv("TENSORCALL_TEST_TRANSPORT")) return {only};
#ifdef TENSORCALL_HAS_TENSORPIPE
  return {"shm", "tcp", "tensorpipe"};
#else
  return {"shm", "tcp"};
#endif
}

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kWaitLimit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(500us);
  }
  return true;
}

void in_parallel(int count, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i)
    threads.emplace_back([&, i] { EXPECT_NO_THROW(work(i)) << "thread " << i; });
}

testing::AssertionResult fails(const std::type_info& type, const std::string& text,
                               const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    if (typeid(error) == type && std::strstr(error.what(), text.c_str()) != nullptr) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "it threw " << typeid(error).name() << ": " << error.what();
  }
  return testing::AssertionFailure() << "it threw nothing";
}

testing::AssertionResult fails(const std::type_info& type, const std::string& text, bool may_have_run,
                               const std::function<void()>& action) {
  return fails(type, text, [&] {
    try {
      action();
    } catch (const Error& error) {
      if (error.may_have_run() == may_have_run) throw;
      throw std::logic_error(std::string("may_have_run is wrong for: ") + error.what());
    }
  });
}

// It takes hold of them all first, so that it spares whatever is opened in their place.
void reset_connections() {
  std::vector<int> connected;
  for (int fd = STDERR_FILENO + 1; fd < 1024; ++fd) {
    sockaddr_storage address{};
    socklen_t size = sizeof address;
    if (::getpeername(fd, reinterpret_cast<sockaddr*>(&address), &size) == 0) connected.push_back(fd);
  }
  for (int& fd : connected) fd = ::fcntl(fd, F_DUPFD_CLOEXEC, 0);
  for (const int fd : connected) {
    ::shutdown(fd, SHUT_RDWR);
    ::close(fd);
  }
}

Tensor pattern(Int size, int seed) {
  Tensor tensor = Tensor::empty({size}, DType::float32);
  fill(tensor, seed);
  return tensor;
}

void fill(const Tensor& tensor, int seed) {
  const std::vector<float> period = one_period(seed);
  for (Int i = 0; i < tensor.numel(); i += kPeriod) {
    std::copy_n(period.data(), std::min(kPeriod, tensor.numel() - i), tensor.data<float>() + i);
  }
}

bool has_pattern(const Tensor& tensor, Int size, int seed) {
  const Tensor expected = pattern(size, seed);
  return tensor.numel() == size && std::memcmp(tensor.data(), expected.data(), expected.nbytes()) == 0;
}

std::uint64_t messages(const PeerStats::Direction& direction) {
  return std::accumulate(direction.messages_by_mode.begin(), direction.messages_by_mode.end(),
                         std::uint64_t{0});
}

void Gate::pass() {
  ++arrivals_;
  std::unique_lock lock(mutex_);
  EXPECT_TRUE(opened_.wait_for(lock, kWaitLimit, [&] { return open_; }));
}

void Gate::open() {
  const std::lock_guard lock(mutex_);
  open_ = true;
  opened_.notify_all();
}

bool Gate::await_arrivals(int count) const {
  return eventually([&] { return arrivals_ >= count; });
}

// Two sockets with SO_REUSEADDR may share a port as long as only one listens. Setting it after the bind keeps
// this one from sharing with another test's.
Port::Port(int wanted) : socket_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(wanted), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  if (wanted > 65535 || ::bind(socket_, reinterpret_cast<sockaddr*>(&address), size) != 0) return;
  const int on = 1;
  ::setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  ::getsockname(socket_, reinterpret_cast<sockaddr*>(&address), &size);
  number_ = ntohs(address.sin_port);
}

Port::~Port() { ::close(socket_); }

void Port::occupy() const { ASSERT_EQ(::listen(socket_, 16), 0); }

Options options_for(int rank, int world_size, const Port& port, const std::string& transport) {
  Options options;
  options.rank = rank;
  options.world_size = world_size;
  options.rendezvous_port = port.number();
  options.token = kToken;
  options.transports = {transport};
  options.join_timeout = options.call_timeout = kWaitLimit;
  options.log_level = LogLevel::error;
  return options;
}

ScopedVariables::ScopedVariables(const Variables& variables) {
  for (const auto& [name, value] : variables) {
    const char* before = std::getenv(name.c_str());
    before_[name] = before != nullptr ? before : "";
    set(name, value);
  }
}

ScopedVariables::~ScopedVariables() {
  for (const auto& [name, value] : before_) set(name, value);
}

Cluster::Cluster(int size, const std::string& transport, const std::function<void(Options&)>& adjust) {
  for (int rank = 0; rank < size; ++rank) {
    Options options = options_for(rank, size, port_, transport);
    options.log_level = LogLevel::warning;
    options.log = [this](LogLevel, std::string_view line) {
      const std::lock_guard lock(mutex_);
      log_.append(line).push_back('\n');
    };
    if (adjust) adjust(options);
    agents_.push_back(std::make_unique<Agent>(options));
    agents_.back()->serve("echo", [](Value value) { return value; });
  }
  in_parallel(size, [&](int rank) { agents_[rank]->join(); });
}

Cluster::~Cluster() {
  if (agents_.front()) shutdown();
}

void Cluster::shutdown() {
  in_parallel(static_cast<int>(agents_.size()), [&](int rank) {
    if (agents_[rank]) agents_[rank]->shutdown(kWaitLimit);
  });
}

std::string Cluster::log() {
  const std::lock_guard lock(mutex_);
  return log_;
}

Variables variables_for(int rank, int world_size, const Port& port, const std::string& transport) {
  return {{"RANK", std::to_string(rank)},
          {"WORLD_SIZE", std::to_string(world_size)},
          {"TENSORCALL_RENDEZVOUS_PORT", std::to_string(port.number())},
          {"TENSORCALL_TOKEN", kToken},
          {"TENSORCALL_TRANSPORTS", transport}};
}

Process::Process(const Variables& variables, const std::string& name) {
  std::vector<std::string> entries;
  for (const auto& [name, value] : variables) entries.emplace_back(name).append("=").append(value);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const bool is_passed_on = text.starts_with("LD_") || text.find("SAN_OPTIONS=") != text.npos ||
                              text.starts_with("UCX_") || text.starts_with("TENSORCALL_UCX_LIBRARY=");
    if (is_passed_on && !variables.contains(std::string(text.substr(0, text.find('=')))))
      entries.emplace_back(text);
  }
  std::vector<char*> environment(entries.size() + 1);
  std::transform(entries.begin(), entries.end(), environment.begin(), [](auto& each) { return each.data(); });
  std::string program = std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
  const std::array<char*, 2> arguments{program.data(), nullptr};
  if (::posix_spawn(&id_, program.c_str(), nullptr, nullptr, arguments.data(), environment.data()) != 0) {
    throw std::runtime_error("cannot start " + program);
  }
}

void Process::stop() const {
  ASSERT_NE(id_, 0);
  ::kill(id_, SIGSTOP);
  ::waitpid(id_, nullptr, WUNTRACED);
}

void Process::resume() const {
  if (id_ != 0) ::kill(id_, SIGCONT);
}

void Process::kill() {
  if (id_ != 0) ::kill(id_, SIGKILL);
  wait();
}

int Process::wait() {
  int status = 0;
  if (id_ != 0) ::waitpid(std::exchange(id_, 0), &status, 0);
  return status;
}

Job::Job(int size, const std::string& transport, const std::function<void(Options&)>& adjust,
         const Variables& variables, const std::string& program)
    : agent(adjusted(options_for(0, size, port_, transport), adjust)) {
  for (int rank = 1; rank < size; ++rank) {
    Variables all = variables;
    all.merge(variables_for(rank, size, port_, transport));
    processes_.push_back(std::make_unique<Process>(all, program));
  }
  agent.join();
}

void Job::shutdown() {
  for (const auto& process : processes_) process->resume();
  ASSERT_NO_THROW(agent.shutdown(kWaitLimit));
  for (const auto& process : processes_) EXPECT_EQ(process->wait(), 0);
}

Mapping::Mapping(Int floats)
    : floats_(floats),
      data_(static_cast<float*>(::mmap(nullptr, floats * sizeof(float), PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  if (data_ == MAP_FAILED) throw std::bad_alloc();
}

Mapping::~Mapping() { ::munmap(data_, floats_ * sizeof(float)); }

}  // namespace tensorcall::test
