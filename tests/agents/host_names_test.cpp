// Meeting at a host name that is odd, late or unknown.

#include <dlfcn.h>
#include <netdb.h>
#include <unistd.h>

#include "tests/agents/meeting.h"

namespace {

std::atomic<int> silent_lookups{0};
std::atomic<bool> late_name_exists{false};

}  // namespace

// The name server of these tests. It replaces the C library's for the whole program.
extern "C" int getaddrinfo(const char* name, const char* service, const addrinfo* req, addrinfo** pai) {
  const auto real = reinterpret_cast<decltype(&getaddrinfo)>(::dlsym(RTLD_NEXT, "getaddrinfo"));
  const std::string_view host = name;
  if (!host.ends_with(".test")) return real(name, service, req, pai);
  if (host == "silent.test") {
    ++silent_lookups;
    while (true) ::pause();
  }
  const bool exists = host == "debian.test" || (host == "late.test" && late_name_exists.exchange(true));
  return exists ? real("127.0.1.1", service, req, pai) : EAI_NONAME;
}

namespace tensorcall::test {
namespace {

Options named(const char* host, int rank, int world_size, const Port& port) {
  Options options = options_for(rank, world_size, port);
  options.master_addr = host;
  return options;
}

TEST(HostName, ThatMapsToLoopbackHereStillLetsOtherMachinesIn) {
  const Port for_observers;
  Cluster group(3, "tcp", [&](Options& options) {
    options.master_addr = "debian.test";
    options.observer_port = for_observers.number();
  });
  EXPECT_THAT(listening(), testing::AllOf(testing::SizeIs(4),
                                          testing::Each(testing::Key(testing::AnyOf("::", "0.0.0.0")))));
  for (int i = 0; i < 9; ++i) EXPECT_EQ(group[i / 3].call<int>(i % 3, "echo", i), i);
}

TEST(HostName, MayAppearLate) {
  const Port port;
  late_name_exists = false;
  in_parallel(2, [&](int rank) { join_and_call(named("late.test", rank, 2, port)); });
}

TEST(HostName, ThatIsUnknownIsBlamedForTheTimeout) {
  const Port port;
  EXPECT_TRUE(eventually([&] {
    return fails(typeid(TimeoutError), "cannot look up unknown.test",
                 [&] { join_and_call(briefly(named("unknown.test", 1, 2, port))); });
  }));
}

TEST(HostName, LoopbackIsPointedOutInATimeout) {
  const Port port;
  for (const int rank : {0, 1}) {
    EXPECT_FAILS(TimeoutError, "MASTER_ADDR", join_and_call(briefly(options_for(rank, 2, port))));
  }
}

TEST(Interrupting, EndsAJoinWhoseLookupHangs) {
  const int before = silent_lookups;
  expect_to_be_interrupted(named("silent.test", 1, 2, Port()), [&] { return silent_lookups > before; });
}

TEST(Interrupting, EndsAJoinThatGetsNoAnswer) {
  const Port port;
  port.occupy();
  expect_to_be_interrupted(options_for(1, 2, port));
}

}  // namespace
}  // namespace tensorcall::test
