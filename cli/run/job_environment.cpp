#include "cli/run/job_environment.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace tensorcall::cli {
namespace {

bool is_set(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0';
}

template <std::size_t kBytes>
std::string random_hex() {
  std::array<unsigned char, kBytes> bytes{};
  check(getentropy(bytes.data(), bytes.size()), "cannot get random bytes");
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

}  // namespace

JobEnvironment::JobEnvironment(const Job& job)
    : common_{{"WORLD_SIZE", std::to_string(job.ranks)},
              {"LOCAL_WORLD_SIZE", std::to_string(job.ranks)},
              {"MASTER_ADDR", "127.0.0.1"},
              {"TENSORCALL_JOB_ID", random_hex<8>()}} {
  if (!is_set("TENSORCALL_TOKEN")) common_["TENSORCALL_TOKEN"] = random_hex<32>();
  if (job.port != 0) {
    common_["MASTER_PORT"] = std::to_string(job.port);
  } else if (!is_set("MASTER_PORT")) {
    common_["MASTER_PORT"] = std::to_string(reserve_port());
  }
  if (job.elastic) common_["TENSORCALL_ELASTIC"] = "1";
  // Python would hold back what it prints to a pipe, and lose that if it is killed.
  if (job.label && std::getenv("PYTHONUNBUFFERED") == nullptr) common_["PYTHONUNBUFFERED"] = "1";

  if (!job.is_listed) return;
  Variables all = of_rank(0, 0);
  all.merge(variables_in(environ));
  const int record = JobRecord::publish(fmt::format("{}", fmt::join(job.command, " ")), all);
  if (record >= 0) record_.emplace(record);
}

Variables JobEnvironment::of_rank(int rank, int restarts) const {
  Variables variables = common_;
  variables["RANK"] = variables["LOCAL_RANK"] = std::to_string(rank);
  variables["TENSORCALL_RESTART_COUNT"] = std::to_string(restarts);
  return variables;
}

// The kernel never hands out a port that a socket is bound to. Yet while that socket does not listen, and
// both set SO_REUSEADDR, a rank can bind the port too, as PyTorch's store does.
int JobEnvironment::reserve_port() {
  const char* failure = "cannot reserve a MASTER_PORT";
  const int fd = reservation_.emplace(check(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), failure)).get();
  sockaddr_in address{.sin_family = AF_INET};
  socklen_t length = sizeof address;
  check(bind(fd, reinterpret_cast<sockaddr*>(&address), length), failure);
  check(getsockname(fd, reinterpret_cast<sockaddr*>(&address), &length), failure);
  const int on = 1;
  check(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), failure);
  return ntohs(address.sin_port);
}

}  // namespace tensorcall::cli
