// The threads that notice when a GPU has got somewhere. They ask, because the driver's own callbacks hold up
// their stream and never come after an error. Each runs only while it has work. Thread-safe.
#pragma once

#include <functional>
#include <memory>

namespace tensorcall::transport::cuda {

// Calls `is_done` on another thread until it returns true, and then destroys it there. It must not throw.
void watch(std::function<bool()> is_done) noexcept;
// The same for one whose destruction frees memory. That may wait for the GPU, and must not delay the others.
void watch_and_free(std::function<bool()> is_done) noexcept;
// Drops the reference there.
void free_elsewhere(std::shared_ptr<const void> memory) noexcept;

}  // namespace tensorcall::transport::cuda
