# These run for every lock, every reading of the clock or every wait, so they are optimised.
set(optimised heap.cpp history.cpp kernel.cpp needless_waits.cpp system_calls.cpp)
set_source_files_properties(${optimised} PROPERTIES COMPILE_OPTIONS -O2)

add_executable(simulation ${optimised} blame.cpp call.cpp collectives.cpp faults.cpp handlers.cpp ledger.cpp main.cpp
                          member.cpp network.cpp run.cpp scale.cpp scenario.cpp script.cpp socket.cpp stand_in.cpp
                          turn_checker.cpp)
target_link_libraries(simulation PRIVATE tensorcall_agents fmt::fmt ${CMAKE_DL_LIBS})
# The libraries must find the replacements.
set_target_properties(simulation PROPERTIES ENABLE_EXPORTS ON)

# The engine once more, with the assertions that a sanitizer's build has already. The linker then takes nothing
# from the other copy.
if(NOT TENSORCALL_SANITIZE)
  get_target_property(engine tensorcall_rpc_objects SOURCES)
  list(TRANSFORM engine PREPEND ${PROJECT_SOURCE_DIR}/rpc/)
  add_library(simulation_engine OBJECT ${engine})
  target_compile_options(simulation_engine PRIVATE -O1 -UNDEBUG)
  target_link_libraries(simulation_engine PRIVATE tensorcall_rpc)
  set_target_properties(simulation_engine PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(simulation PRIVATE simulation_engine)
endif()

set(seeds 300)
if(TENSORCALL_SANITIZE)
  set(seeds 100)
endif()
add_test(NAME simulation COMMAND simulation --seeds ${seeds})
set_tests_properties(simulation PROPERTIES TIMEOUT 600)
tensorcall_python_test(simulation_check ENVIRONMENT SIMULATION=$<TARGET_FILE:simulation>)
tensorcall_python_test(simulation_scale ENVIRONMENT SIMULATION=$<TARGET_FILE:simulation>)
