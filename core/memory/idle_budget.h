// Bounds the memory that all of the process's pools together keep for reuse. Thread-safe.
#pragma once

#include <cstddef>

namespace tensorcall::core::idle_budget {

// A sixteenth of `memory_limit`, since a container often holds eight ranks, and at most 2 GiB.
std::size_t limit() noexcept;

// Returns false, and charges nothing, if that much more does not fit.
bool charge(std::size_t bytes) noexcept;
void refund(std::size_t bytes) noexcept;

}  // namespace tensorcall::core::idle_budget
