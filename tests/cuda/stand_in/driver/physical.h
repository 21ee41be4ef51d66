// The memory behind a cuMemCreate handle. It is a memfd, so it lives as long as any process has it mapped or
// holds a descriptor.
#pragma once

#include <cstddef>
#include <memory>

#include "entry.h"
#include "ledger.h"

namespace stand_in {

inline constexpr std::size_t kGranularity = 2 << 20;

struct Physical {
  explicit Physical(int file);
  Physical(const Physical&) = delete;
  Physical& operator=(const Physical&) = delete;
  ~Physical();

  const int file;
  bool exportable = false;
  std::shared_ptr<Charge> charge;
};

const Physical& physical_of(CUmemGenericAllocationHandle handle);

// Opens every call of virtual memory management. None of them needs a context.
void begin_vmm_call();

}  // namespace stand_in
