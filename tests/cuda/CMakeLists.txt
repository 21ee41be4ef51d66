add_subdirectory(stand_in)

# One program, which is also its own peer. It runs on a real driver where that has a GPU.
add_executable(cuda_test
  gpu.cpp main.cpp peer_process.cpp rank.cpp team.cpp
  calls_test.cpp devices_test.cpp failures_test.cpp handover_test.cpp held_test.cpp host_test.cpp
  many_tensors_test.cpp memory_test.cpp ordering_test.cpp paths_test.cpp small_test.cpp values_test.cpp
  window_test.cpp)
target_include_directories(cuda_test SYSTEM PRIVATE ${TENSORCALL_CUDA_INCLUDE_DIR})
target_link_libraries(cuda_test PRIVATE agents_support ${CMAKE_DL_LIBS})
target_precompile_headers(cuda_test REUSE_FROM tensorcall_test_main)
add_dependencies(cuda_test cuda_stand_in)

set(run Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/stand_in/with_driver $<TARGET_FILE_DIR:cuda_stand_in>
        $<TARGET_FILE:cuda_test> --gtest_brief=1)
# Under a sanitizer, the tests that measure memory take longer than all the rest, and reach no other code.
if(TENSORCALL_SANITIZE)
  set(filter --gtest_filter=-*TenThousand*:*BoundedPinnedMemory*)
endif()
add_test(NAME cuda COMMAND ${run} ${filter})
set_tests_properties(cuda PROPERTIES LABELS cuda TIMEOUT 600)

# It drives a connection by hand, so it needs the layers themselves.
add_executable(cuda_staging_test gpu.cpp staging_test.cpp ../agents/support.cpp)
target_include_directories(cuda_staging_test SYSTEM PRIVATE ${TENSORCALL_CUDA_INCLUDE_DIR})
target_link_libraries(cuda_staging_test PRIVATE tensorcall_agents tensorcall_test_main ${CMAKE_DL_LIBS})
add_dependencies(cuda_staging_test cuda_stand_in)
add_test(NAME cuda_staging
  COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/stand_in/with_driver $<TARGET_FILE_DIR:cuda_stand_in>
          $<TARGET_FILE:cuda_staging_test> --gtest_brief=1)
set_tests_properties(cuda_staging PROPERTIES
  LABELS cuda
  TIMEOUT 300
  ENVIRONMENT "STAND_IN_CUDA=1;STAND_IN_CUDA_MEMORY=268435456")

# Shows that TEST would notice a missing wait: on a stand-in that ignores such events, it must get wrong data.
function(cuda_test_needs events test)
  string(REGEX REPLACE "^.*\\.|/.*$" "" behaviour ${test})
  set(name cuda_without_${events}.${behaviour})
  add_test(NAME ${name} COMMAND ${run} --gtest_filter=${test})
  set_tests_properties(${name} PROPERTIES
    LABELS cuda
    TIMEOUT 300
    ENVIRONMENT "STAND_IN_CUDA=1;STAND_IN_CUDA_IGNORES=${events};STAND_IN_CUDA_DELAY_US=10000"
    PASS_REGULAR_EXPRESSION "wrong data.*FAILED  . ${test}")
endfunction()

# These race on purpose, and a sanitizer would stop them before they compare.
if(TENSORCALL_SANITIZE)
  return()
endif()
cuda_test_needs(event_waits Ordering.AnArgumentIsReadyOnTheHandlersStream/host)
cuda_test_needs(event_waits Ordering.AResultIsReadyOnTheCallersStream/host)
cuda_test_needs(event_waits Ordering.AFuturesResultIsReadyOnTheStreamOfWhoeverTakesIt/host)
cuda_test_needs(event_queries Ordering.ARequestFollowsTheCallersStream/ipc)
cuda_test_needs(event_queries Ordering.AReplyFollowsTheHandlersStream/ipc)
cuda_test_needs(event_queries Ordering.AReceivedTensorIsNotReusedWhileItsStreamStillReadsIt/ipc)
