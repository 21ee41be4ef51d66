# The test suites, one folder for each folder of the project.

find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)

# Tests spend their time in the library and in the compiler, so their own code is not optimised.
add_compile_options(-O0)
# A precompiled header is shared only among targets with equal flags, and CMake would give -fPIC to the
# library that owns it but -fPIE to the programs.
set(CMAKE_POSITION_INDEPENDENT_CODE OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/bin)

add_library(tensorcall_test_main STATIC main.cpp)
target_include_directories(tensorcall_test_main PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(tensorcall_test_main PUBLIC TENSORCALL_PYTHON="${Python3_EXECUTABLE}")
if(TENSORCALL_HAS_TENSORPIPE)
  target_compile_definitions(tensorcall_test_main PUBLIC TENSORCALL_HAS_TENSORPIPE)
endif()
if(TENSORCALL_SANITIZE MATCHES undefined)
  # These check each use of a pointer, and would take a third of the time that GoogleTest's templates take to
  # compile. The library keeps them, and the tests keep AddressSanitizer's checks.
  target_compile_options(tensorcall_test_main PUBLIC -fno-sanitize=alignment,null,pointer-overflow,vptr)
endif()
target_link_libraries(tensorcall_test_main PUBLIC GTest::gmock GTest::gtest rapidcheck)
target_precompile_headers(tensorcall_test_main PRIVATE
  <chrono> <condition_variable> <filesystem> <future> <random> <span> <thread> <gmock/gmock.h> <gtest/gtest.h>)

# tensorcall_test(NAME SOURCES files... LINKS targets... [TIMEOUT seconds]) builds the GoogleTest program
# NAME_test, with GoogleMock and RapidCheck, and registers it with CTest as NAME.
function(tensorcall_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "TIMEOUT" "SOURCES;LINKS")
  if(NOT arg_TIMEOUT)
    set(arg_TIMEOUT 300)
  endif()
  add_executable(${name}_test ${arg_SOURCES})
  target_link_libraries(${name}_test PRIVATE tensorcall_test_main ${arg_LINKS})
  target_precompile_headers(${name}_test REUSE_FROM tensorcall_test_main)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT ${arg_TIMEOUT})
endfunction()

# tensorcall_python_test(NAME [ENVIRONMENT NAME=value...]) registers the unittest script
# NAME_test.py as NAME.
function(tensorcall_python_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "ENVIRONMENT")
  add_test(NAME ${name} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py)
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 ENVIRONMENT "${arg_ENVIRONMENT}")
endfunction()

add_subdirectory(core)
add_subdirectory(serde)
add_subdirectory(transport)
add_subdirectory(rpc)
add_subdirectory(agents)
add_subdirectory(gateway)
add_subdirectory(training)
add_subdirectory(security)
add_subdirectory(fuzz)
# ThreadSanitizer is too slow for the deadlines of the first two, and the simulation runs one thread at a time.
if(NOT TENSORCALL_SANITIZE MATCHES thread)
  add_subdirectory(resources)
  add_subdirectory(chaos)
  add_subdirectory(simulation)
endif()
if(TENSORCALL_CUDA_INCLUDE_DIR)
  add_subdirectory(cuda)
endif()
add_subdirectory(tools)
if(TENSORCALL_BUILD_CLI)
  add_subdirectory(cli)
  add_subdirectory(examples)
endif()
if(TENSORCALL_BUILD_CLI AND TENSORCALL_BUILD_PYTHON)
  add_subdirectory(python)
endif()
# An outside project would have to be built with the same sanitizers, and would prove nothing more.
if(TENSORCALL_BUILD_CLI AND TENSORCALL_INSTALL AND NOT TENSORCALL_SANITIZE)
  add_subdirectory(package)
endif()

get_directory_property(folders SUBDIRECTORIES)
foreach(folder IN LISTS folders)
  cmake_path(GET folder FILENAME name)
  set_property(DIRECTORY ${folder} PROPERTY LABELS ${name})
endforeach()
