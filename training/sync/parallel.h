// Shares a pass over a model among a few threads, since one core cannot keep the memory bus busy.
#pragma once

#include <cstddef>
#include <functional>

namespace tensorcall::training {

// Calls `work(first, end)` for ranges that make up `count` items, which have that many bytes in all. Few
// bytes stay on this thread. It throws the first error, once all threads have ended.
void in_parallel(std::size_t count, std::size_t bytes,
                 const std::function<void(std::size_t, std::size_t)>& work);

}  // namespace tensorcall::training
