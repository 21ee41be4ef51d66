#include "transport/ucx/rdma_ports.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace tensorcall::transport::ucx {
namespace {

// These files read like "4: ACTIVE".
std::string word_in(const std::filesystem::path& file) {
  std::string number;
  std::string word;
  std::ifstream(file) >> number >> word;
  return word;
}

}  // namespace

std::vector<std::string> rdma_ports() {
  using Folder = std::filesystem::directory_iterator;
  std::vector<std::string> ports;
  std::error_code absent;
  for (const std::filesystem::path& device : Folder("/sys/class/infiniband", absent)) {
    // UCX has no transport for iWARP.
    if (word_in(device / "node_type") == "RNIC") continue;
    for (const std::filesystem::path& port : Folder(device / "ports", absent)) {
      if (word_in(port / "state") == "ACTIVE")
        ports.push_back(device.filename().native() + ":" + port.filename().native());
    }
  }
  std::ranges::sort(ports);
  return ports;
}

}  // namespace tensorcall::transport::ucx
