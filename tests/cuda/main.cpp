// The entry point of the CUDA tests, and of their peers.

#include <cstdlib>

#include "tests/cuda/team.h"

// NOLINTBEGIN(readability-identifier-naming)
// ThreadSanitizer would keep each peer for a second at its exit.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_options() { return "atexit_sleep_ms=0"; }
// It does not see the lock under which glibc frees a loaded driver's variables for a thread that has ended.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:_dl_deallocate_tls\n";
}
// NOLINTEND(readability-identifier-naming)

namespace tensorcall::test {
namespace {

class Peers final : public testing::Environment {
  void TearDown() override { Team::dismiss_all(); }
};

}  // namespace
}  // namespace tensorcall::test

int main(int argc, char** argv) {
  using tensorcall::test::PeerProcess;
  // Streams that share a hardware queue wait for each other, which would hide a missing wait.
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  if (argc == 2 && argv[1] == PeerProcess::kFlag) return PeerProcess::run();
  testing::InitGoogleMock(&argc, argv);
  testing::AddGlobalTestEnvironment(new tensorcall::test::Peers);
  return RUN_ALL_TESTS();
}
