# What tensorcall is compared with. A peer that is not installed is left out, and bench/run says so.

# Builds generated code into a library, whose headers and sources are exempt from warnings.
function(tensorcall_generated name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "INPUT" "OUTPUT;COMMAND;LINKS")
  add_custom_command(OUTPUT ${arg_OUTPUT} COMMAND ${arg_COMMAND} ${CMAKE_CURRENT_SOURCE_DIR}/${arg_INPUT}
                     DEPENDS ${arg_INPUT} VERBATIM)
  add_custom_target(${name}_sources DEPENDS ${arg_OUTPUT})
  add_dependencies(bench_generated ${name}_sources)
  add_library(${name} STATIC ${arg_OUTPUT})
  add_dependencies(${name} ${name}_sources)
  target_compile_options(${name} PRIVATE -w)
  target_include_directories(${name} SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(${name} PUBLIC ${arg_LINKS})
endfunction()

tensorcall_benchmark(floors_bench SOURCES floors.cpp LINKS bench_harness)

# The library itself needs Thrift, so it is always here.
tensorcall_generated(bench_thrift_echo
  INPUT echo.thrift
  OUTPUT Echo.cpp Echo.h Echo.tcc echo_types.h echo_types.tcc
  COMMAND ${TENSORCALL_THRIFT_COMPILER} --gen cpp:templates,no_skeleton -out .
  LINKS PkgConfig::tensorcall_thrift)
tensorcall_benchmark(thrift_bench SOURCES thrift.cpp LINKS bench_harness bench_thrift_echo)

if(TENSORCALL_HAS_TENSORPIPE)
  tensorcall_benchmark(tensorpipe_bench SOURCES tensorpipe.cpp LINKS bench_harness tensorcall_tensorpipe)
else()
  message(STATUS "Not benchmarking TensorPipe: install libtensorpipe-dev")
endif()

pkg_check_modules(tensorcall_grpc QUIET IMPORTED_TARGET grpc++ protobuf)
find_program(TENSORCALL_PROTOC protoc)
find_program(TENSORCALL_GRPC_PLUGIN grpc_cpp_plugin)
if(tensorcall_grpc_FOUND AND TENSORCALL_PROTOC AND TENSORCALL_GRPC_PLUGIN)
  tensorcall_generated(bench_grpc_echo
    INPUT echo.proto
    OUTPUT echo.pb.cc echo.pb.h echo.grpc.pb.cc echo.grpc.pb.h
    COMMAND ${TENSORCALL_PROTOC} --cpp_out=. --grpc_out=. --plugin=protoc-gen-grpc=${TENSORCALL_GRPC_PLUGIN}
            -I${CMAKE_CURRENT_SOURCE_DIR}
    LINKS PkgConfig::tensorcall_grpc)
  tensorcall_benchmark(grpc_bench SOURCES grpc.cpp LINKS bench_harness bench_grpc_echo)
else()
  message(STATUS "Not benchmarking gRPC: install libgrpc++-dev, libprotobuf-dev and protobuf-compiler-grpc")
endif()
