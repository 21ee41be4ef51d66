add_executable(chaos_rank parcel.cpp plan.cpp rank.cpp workload.cpp)
target_include_directories(chaos_rank PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(chaos_rank PRIVATE tensorcall fmt::fmt)
# Each restart makes megabytes of noise.
set_source_files_properties(parcel.cpp PROPERTIES COMPILE_OPTIONS -O1)

set(rank CHAOS_RANK=$<TARGET_FILE:chaos_rank>)
tensorcall_python_test(chaos_check)
tensorcall_python_test(chaos_networks ENVIRONMENT ${rank})

# A busy machine or a sanitizer may hold a rank up for seconds. A call that misses its deadline for good is
# still found, since the rank then cannot shut down.
set(short Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/chaos.py --seed 1 --slack 5 --rate 30)
add_test(NAME chaos_elastic COMMAND ${short} --faults 14)
add_test(NAME chaos_fixed COMMAND ${short} --faults 6 --fixed)
set_tests_properties(chaos_elastic chaos_fixed PROPERTIES TIMEOUT 300 ENVIRONMENT ${rank})
set_tests_properties(chaos_networks chaos_elastic chaos_fixed PROPERTIES SKIP_RETURN_CODE 77)
if(TENSORCALL_HAS_TENSORPIPE)
  add_test(NAME chaos_tensorpipe COMMAND ${short} --faults 10 --transports tensorpipe)
  set_tests_properties(chaos_tensorpipe PROPERTIES TIMEOUT 300 ENVIRONMENT ${rank} SKIP_RETURN_CODE 77)
endif()
