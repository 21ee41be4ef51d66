# The programs that bench/run drives. `benchmarks` builds them all, and `bench_generated` only generates the
# peers' code, which is all that the linter needs.

find_package(benchmark REQUIRED)
find_package(CLI11 REQUIRED)

add_custom_target(benchmarks)
add_custom_target(bench_generated)

add_library(bench_harness STATIC harness/child_process.cpp harness/harness.cpp harness/load.cpp
                                 harness/silence.cpp ../cli/bench/echo.cpp ../cli/bench/work.cpp)
target_include_directories(bench_harness PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(bench_harness PUBLIC fmt::fmt Threads::Threads PRIVATE benchmark::benchmark CLI11::CLI11)

function(tensorcall_benchmark name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LINKS})
  add_dependencies(benchmarks ${name})
endfunction()

foreach(preloaded IN ITEMS slow_clock unpaced)
  add_library(${preloaded} MODULE harness/${preloaded}.cpp)
  target_link_libraries(${preloaded} PRIVATE ${CMAKE_DL_LIBS})
  add_dependencies(benchmarks ${preloaded})
endforeach()

add_subdirectory(peers)

tensorcall_benchmark(agent_bench
  SOURCES agent/capture.cpp agent/echo.cpp agent/first.cpp agent/idle.cpp agent/instructions.cpp agent/load.cpp
          agent/main.cpp agent/memory.cpp agent/overtaking.cpp agent/scaling.cpp agent/state_dict.cpp
          agent/unattended.cpp agent/value_echo.cpp agent/warm.cpp ../cli/bench/tensor_echo.cpp
  LINKS bench_harness tensorcall::tensorcall)
add_dependencies(agent_bench slow_clock)
tensorcall_benchmark(codec_bench SOURCES codec_bench.cpp LINKS tensorcall_serde benchmark::benchmark)
tensorcall_benchmark(mobilenet_layout SOURCES mobilenet_layout.cpp LINKS tensorcall_core)
