#include "rpc/client/one_way_sends.h"

#include <algorithm>

#include <fmt/core.h>

#include "core/trace/text.h"
#include "rpc/link/link.h"
#include "rpc/message/failure.h"

namespace tensorcall::rpc {

void OneWaySends::on_dispatch(const Call& call) {
  constexpr std::size_t kMostNames = 1024;
  ++dispatched_;
  if (names_.size() < kMostNames) names_.try_emplace(call.preamble.function, call.function);
}

void OneWaySends::confirm(std::uint64_t total) noexcept {
  confirmed_ = std::max(confirmed_, std::min(total, dispatched_));
}

void OneWaySends::on_failure(const serde::Preamble& preamble, const Frame& frame) {
  const auto name = names_.find(preamble.function);
  const std::string function = name != names_.end() ? name->second : fmt::format("#{:x}", preamble.function);
  link_.stats().on_one_way_failure(preamble.function, function);
  if (link_.tracer() != nullptr) link_.stats().trace_failure(function, std::nullopt, frame);
  try {
    decode_failure(frame).raise(
        fmt::format("one-way call of '{}' on {}", core::escaped_name(function), link_.peer()));
  } catch (const Error& error) {
    count_failures(1, error.what());
  }
}

void OneWaySends::on_close(const std::string& reason) {
  if (const std::uint64_t count = unconfirmed())
    count_failures(count,
                   fmt::format("{} one-way calls on {} may not have run: {}", count, link_.peer(), reason));
}

void OneWaySends::count_failures(std::uint64_t count, std::string warning) {
  link_.stats().on_failed_sends(count);
  link_.after_unlock().warnings.push_back(std::move(warning));
}

}  // namespace tensorcall::rpc
