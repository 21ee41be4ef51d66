// The entry point of the CUDA tests, and of their peers.

#include <cstdlib>

#include "tests/cuda/team.h"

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
