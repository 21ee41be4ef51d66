// What the stand-in driver exports besides CUDA's functions. A real driver has neither, so tests that may run
// on one find them with dlsym.
#pragma once

#include <cuda.h>

#include <cstdint>

extern "C" {

// `what` names a member of Counts, in driver/counts.h.
std::uint64_t stand_in_cuda_count(const char* what);

// Occupies the stream for that long, as a kernel would.
CUresult stand_in_cuda_spin(CUstream stream, std::uint64_t nanoseconds);
}
