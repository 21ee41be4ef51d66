# A strict stand-in for the CUDA driver, for machines without a GPU. See README.md.

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/lib)
set(CMAKE_CXX_VISIBILITY_PRESET default)
set(exports LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

add_library(cuda_stand_in SHARED
  driver/addresses.cpp driver/allocation.cpp driver/capture.cpp driver/context.cpp driver/copy.cpp
  driver/counts.cpp driver/entry.cpp driver/errors.cpp driver/event.cpp driver/ledger.cpp driver/machine.cpp
  driver/mapping.cpp driver/physical.cpp driver/stream.cpp)
target_include_directories(cuda_stand_in SYSTEM PUBLIC ${TENSORCALL_CUDA_INCLUDE_DIR})
# Its threads may outlive a dlclose.
target_link_options(cuda_stand_in PRIVATE ${exports} LINKER:-z,nodelete)
set_target_properties(cuda_stand_in PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)

# NVIDIA's wheel with cuda.h has no crt/. The runtime's types change between major versions, and these are 13's.
file(STRINGS ${TENSORCALL_CUDA_INCLUDE_DIR}/cuda.h is_cuda_13 REGEX "^#define CUDA_VERSION 13...$")
if(is_cuda_13 AND EXISTS ${TENSORCALL_CUDA_INCLUDE_DIR}/cuda_runtime_api.h
   AND EXISTS ${TENSORCALL_CUDA_INCLUDE_DIR}/crt/host_defines.h)
  add_library(cuda_stand_in_runtime MODULE
    runtime/devices.cpp runtime/kernels.cpp runtime/memory.cpp runtime/runtime.cpp runtime/streams.cpp)
  target_link_libraries(cuda_stand_in_runtime PRIVATE cuda_stand_in ${CMAKE_DL_LIBS})
  target_link_options(cuda_stand_in_runtime PRIVATE ${exports})
  # with_driver finds the driver for it, also where the two were copied to.
  set_target_properties(cuda_stand_in_runtime PROPERTIES SKIP_BUILD_RPATH ON)
endif()
