// The thread that notices when a GPU has got somewhere. It asks, because the driver's own callbacks hold up
// their stream and never come after an error. It runs only while it has work. Thread-safe.
#pragma once

#include <functional>

namespace tensorcall::transport::cuda {

// Calls `is_done` on that thread until it returns true, and then destroys it there. It must not throw.
void watch(std::function<bool()> is_done) noexcept;

}  // namespace tensorcall::transport::cuda
