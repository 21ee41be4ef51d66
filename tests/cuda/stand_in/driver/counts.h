// What the process has asked of the driver, for tests to read. Any thread, with or without the lock.
#pragma once

#include <atomic>
#include <cstdint>

namespace stand_in {

struct Counts {
  using Count = std::atomic<std::uint64_t>;

  Count contexts;
  Count device_syncs;    // cuCtxSynchronize, cuMemFree and cuMemFreeHost
  Count stream_syncs;    // the host's waits for a stream or an event
  Count copied_bytes;    // from device to device
  Count host_bytes;      // between host and device, either way
  Count pageable_bytes;  // those of host_bytes that were not pinned
  Count pinned_bytes;    // allocated now
  Count mapped_bytes;    // device memory that is mapped or allocated now
  Count copy_calls;      // copies and kernels that were queued
  Count exports;
  Count imports;
  Count events;  // alive now
};

inline Counts counts;

}  // namespace stand_in
