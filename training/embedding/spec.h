// A table's options, checked and with their defaults filled in, and the functions that its servers serve.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <tensorcall/training/embedding.h>

namespace tensorcall::training {

// A row's number on its server.
using Row = std::uint32_t;

struct TableSpec : TableOptions {
  // Throws UsageError.
  TableSpec(const TableOptions& options, const ProcessGroupAgent& agent);

  std::int64_t server_count() const noexcept { return std::ssize(servers); }
  // How many of the ids below `id` are on the server with that index.
  std::int64_t rows_below(std::int64_t id, std::int64_t server) const noexcept {
    return (id - server + server_count() - 1) / server_count();
  }
  // The server that gathers a synchronous step.
  int lead() const noexcept { return servers.front(); }
  std::string_view optimizer_name() const noexcept;
  // "weight", and then the optimizer's state under PyTorch's names. Each has a value for each element.
  std::vector<std::string> arrays() const;
  // Equal on two ranks if they mean the same table.
  std::string describe() const;
};

void require_rate(double lr);

// In place of a ticket, from a trainer that has no ids in a synchronous step and so has staged nothing.
inline constexpr std::uint64_t kNoTicket = 0;

namespace verb {

// In an elastic group; see restart_detector.h.
inline constexpr std::string_view kOpen = "open";
inline constexpr std::string_view kUsed = "used";

inline constexpr std::string_view kPull = "pull";
inline constexpr std::string_view kAssign = "assign";
// An asynchronous step.
inline constexpr std::string_view kUpdate = "update";

// A synchronous step. A trainer stages its gradients on the other servers, and then pushes to the lead. Once
// all have, the lead has the others apply them. So all of a trainer's gradients count, or none.
inline constexpr std::string_view kStage = "stage";
inline constexpr std::string_view kPush = "push";
inline constexpr std::string_view kApply = "apply";
inline constexpr std::string_view kLeave = "leave";
inline constexpr std::string_view kMissing = "missing";

// Checkpoints.
inline constexpr std::string_view kHold = "hold";
inline constexpr std::string_view kRead = "read";
inline constexpr std::string_view kWrite = "write";
inline constexpr std::string_view kReset = "reset";
inline constexpr std::string_view kWritten = "written";
inline constexpr std::string_view kRelease = "release";

}  // namespace verb
}  // namespace tensorcall::training
