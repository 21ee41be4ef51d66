# Strict stand-ins for the CUDA driver and runtime, for machines without a GPU. See README.md.

# stand_in_library(NAME SHARED|MODULE files...) exports CUDA's names and no others.
function(stand_in_library name)
  add_library(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES
    CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/lib)
  target_link_options(${name} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endfunction()

stand_in_library(cuda_stand_in SHARED
  driver/addresses.cpp driver/allocation.cpp driver/capture.cpp driver/context.cpp driver/copy.cpp
  driver/counts.cpp driver/entry.cpp driver/errors.cpp driver/event.cpp driver/ledger.cpp driver/machine.cpp
  driver/mapping.cpp driver/physical.cpp driver/stream.cpp)
target_include_directories(cuda_stand_in SYSTEM PUBLIC ${TENSORCALL_CUDA_INCLUDE_DIR})
# Its threads may outlive a dlclose.
target_link_options(cuda_stand_in PRIVATE LINKER:-z,nodelete)
set_target_properties(cuda_stand_in PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)

# The runtime's types change between major versions, and NVIDIA's wheel with cuda.h has no crt/.
file(STRINGS ${TENSORCALL_CUDA_INCLUDE_DIR}/cuda.h is_cuda_13 REGEX "^#define CUDA_VERSION 13...$")
if(is_cuda_13 AND EXISTS ${TENSORCALL_CUDA_INCLUDE_DIR}/cuda_runtime_api.h
   AND EXISTS ${TENSORCALL_CUDA_INCLUDE_DIR}/crt/host_defines.h)
  stand_in_library(cuda_stand_in_runtime MODULE
    runtime/devices.cpp runtime/kernels.cpp runtime/memory.cpp runtime/runtime.cpp runtime/streams.cpp)
  target_link_libraries(cuda_stand_in_runtime PRIVATE cuda_stand_in ${CMAKE_DL_LIBS})
  # with_driver finds the driver for it, wherever the two were copied to.
  set_target_properties(cuda_stand_in_runtime PROPERTIES SKIP_BUILD_RPATH ON)
endif()

tensorcall_test(cuda_stand_in SOURCES memory_test.cpp streams_test.cpp LINKS cuda_stand_in)
set_tests_properties(cuda_stand_in PROPERTIES LABELS cuda)
# It breaks rules on purpose, so it must never meet a real driver: its RPATH wins over LD_LIBRARY_PATH, and it
# lies apart from the programs that are bundled for GPU machines.
target_link_options(cuda_stand_in_test PRIVATE LINKER:--disable-new-dtags)
set_target_properties(cuda_stand_in_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
