// Ranks that are killed leave nothing on the machine. They run where no other program can put anything.

#include <sched.h>
#include <sys/mount.h>
#include <sys/shm.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "tests/core/child.h"
#include "tests/resources/support.h"

namespace tensorcall::test {
namespace {

namespace fs = std::filesystem;

std::string contents_of(const fs::path& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

// The usual places for shared memory and sockets, but for one that holds the programs themselves.
std::vector<std::string> places() {
  std::vector<std::string> found = {"/dev/shm", "/tmp", "/var/tmp", "/run"};
  const std::string program = fs::read_symlink("/proc/self/exe");
  std::erase_if(
      found, [&](const std::string& each) { return !fs::exists(each) || program.starts_with(each + '/'); });
  return found;
}

// Gives this process empty places and its own System V segments.
bool isolate() {
  constexpr int kKinds = CLONE_NEWNS | CLONE_NEWIPC;
  const std::string user = std::to_string(::getuid());
  const std::string group = std::to_string(::getgid());
  if (::unshare(kKinds) != 0) {
    if (::unshare(kKinds | CLONE_NEWUSER) != 0) return false;
    std::ofstream("/proc/self/setgroups") << "deny";
    std::ofstream("/proc/self/uid_map") << user + ' ' + user + " 1";
    std::ofstream("/proc/self/gid_map") << group + ' ' + group + " 1";
  }
  return ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
         std::ranges::all_of(places(), [](const std::string& each) {
           return ::mount("none", each.c_str(), "tmpfs", 0, nullptr) == 0;
         });
}

std::vector<std::string> leftovers() {
  std::vector<std::string> found;
  for (const std::string& place : places()) {
    for (const auto& entry : fs::directory_iterator(place)) found.push_back(entry.path());
  }
  std::istringstream segments(contents_of("/proc/sysvipc/shm"));
  std::string line;
  for (std::getline(segments, line); std::getline(segments, line);) found.push_back(line);
  return found;
}

// They are killed when `wait` returns. Their own directories are all one of the places.
void run_and_kill(const std::string& transport, const std::function<void(const Process&)>& wait) {
  const Port port;
  std::vector<std::unique_ptr<Process>> ranks;
  for (int rank = 0; rank < 3; ++rank) {
    Variables variables = variables_for(rank, 3, port, transport);
    variables["BUSY"] = "1";
    for (const char* name : {"HOME", "TMPDIR", "XDG_RUNTIME_DIR"}) variables[name] = fs::current_path();
    ranks.push_back(std::make_unique<Process>(variables, kRank));
  }
  wait(*ranks.front());
  for (const auto& rank : ranks) ::kill(rank->id(), SIGKILL);
  for (const auto& rank : ranks) EXPECT_EQ(rank->wait(), SIGKILL);
}

TEST(Sigkill, OfEveryRankAtAnyMomentLeavesNoSegmentOrFile) {
  Child child([](Child& self) {
    if (!isolate()) return;
    self.signal();
    fs::current_path(places().front());
    for (Duration delay = 1ms; delay < 100ms; delay *= 2) {
      for (const char* transport : {"shm", "tcp"})
        run_and_kill(transport, [&](const Process&) { std::this_thread::sleep_for(delay); });
    }
    run_and_kill("shm", [](const Process& rank) {
      const std::string maps = "/proc/" + std::to_string(rank.id()) + "/maps";
      EXPECT_TRUE(eventually([&] { return contents_of(maps).find("tensorcall-slab") != std::string::npos; }));
    });
    EXPECT_THAT(leftovers(), testing::IsEmpty());

    // It would have seen them.
    std::ofstream("file") << ::shmget(IPC_PRIVATE, 4096, 0600);
    EXPECT_EQ(leftovers().size(), 2);
  });
  if (!child.await()) GTEST_SKIP() << "this process may not have a mount namespace of its own";
  EXPECT_TRUE(child.wait());
}

}  // namespace
}  // namespace tensorcall::test
