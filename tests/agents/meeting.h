// What the tests of meeting and of listening share.

#pragma once

#include <netdb.h>
#include <sys/socket.h>

#include <filesystem>
#include <future>
#include <set>

#include "core/os/interruption.h"
#include "tests/agents/support.h"

namespace tensorcall::test {

// Joins, checks that every rank is of the same group, and shuts down.
inline void join_and_call(const Options& options, int group = 0) {
  Agent agent(options);
  agent.serve("group", [group] { return group; });
  agent.join();
  for (int rank = 0; rank < agent.world_size(); ++rank) EXPECT_EQ(agent.call<int>(rank, "group"), group);
  agent.shutdown(kWaitLimit);
}

inline std::future<void> begin_joining(const Options& options, int group = 0) {
  return std::async(std::launch::async, join_and_call, options, group);
}

inline Options briefly(Options options) {
  options.join_timeout = kBrief;
  return options;
}

// The sockets on which this process listens, as address and port.
inline std::set<std::pair<std::string, int>> listening() {
  std::set<std::pair<std::string, int>> found;
  for (const std::filesystem::directory_entry& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int socket = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t size = sizeof listens;
    if (::getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) != 0 || listens == 0) continue;
    sockaddr_storage storage{};
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    std::array<char, NI_MAXHOST> host{};
    std::array<char, NI_MAXSERV> port{};
    size = sizeof storage;
    if (::getsockname(socket, address, &size) != 0 || storage.ss_family == AF_UNIX) continue;
    ::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV);
    found.emplace(host.data(), std::stoi(port.data()));
  }
  return found;
}

class MemoryStore final : public Store {
 public:
  void set(const std::string& key, const std::string& value) override {
    const std::lock_guard lock(mutex_);
    values_[key] = edit ? edit(value) : value;
  }
  std::optional<std::string> get(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    ++reads;
    return values_.contains(key) ? std::optional(values_[key]) : std::nullopt;
  }
  Variables values() {
    const std::lock_guard lock(mutex_);
    return values_;
  }

  std::function<std::string(const std::string&)> edit;
  std::atomic<int> reads{0};

 private:
  std::mutex mutex_;
  Variables values_;
};

class StoreRendezvous : public testing::Test {
 protected:
  Options options(int rank, int world_size = 2) const {
    Options options = options_for(rank, world_size, Port());
    options.rendezvous_port = 0;
    options.store = store_;
    return options;
  }

  const std::shared_ptr<MemoryStore> store_ = std::make_shared<MemoryStore>();
};

class InterruptWhen final : core::Interruption {
 public:
  explicit InterruptWhen(std::function<bool()> condition) : condition_(std::move(condition)) {}

 private:
  bool ask() noexcept override { return condition_(); }

  std::function<bool()> condition_;
};

// Without the interruption, join would never end.
inline void expect_to_be_interrupted(
    Options options, const std::function<bool()>& when = [] { return true; }) {
  options.join_timeout = kNoTimeout;
  const InterruptWhen interruption(when);
  EXPECT_THROW(join_and_call(options), Error);
}

}  // namespace tensorcall::test
