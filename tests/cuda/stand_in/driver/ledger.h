// How much of each GPU's memory all the processes of the machine hold. Each allocation is a shared lock on a
// range, as long as itself, of the empty file that STAND_IN_CUDA_LEDGER names. So memory that several
// processes hold counts once, and the kernel settles the account of a process that is killed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace stand_in {

std::size_t free_memory(int gpu);

// A process's hold on some memory.
class Charge {
 public:
  // Refuses if the GPU has too little left. Only `shareable` memory has a position that others can join.
  static std::shared_ptr<Charge> make(int gpu, std::size_t size, bool shareable);
  static std::shared_ptr<Charge> join(int gpu, std::size_t size, std::int64_t position);

  Charge(int gpu, std::size_t size, std::int64_t position);
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;
  ~Charge();

  const int gpu;
  const std::size_t size;
  const std::int64_t position;
};

}  // namespace stand_in
