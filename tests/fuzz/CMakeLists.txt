add_executable(vandal vandal.cpp)
target_include_directories(vandal PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(vandal PRIVATE tensorcall)
tensorcall_test(corruption SOURCES corruption_test.cpp LINKS agents_support)
add_dependencies(corruption_test vandal)

# The libFuzzer targets, which ./run builds in a tree of its own. Any other tree only learns how to compile their
# sources, for clang-tidy.

set(targets control pickle preamble ring zip)

add_library(fuzz_support STATIC EXCLUDE_FROM_ALL support.cpp)
target_link_libraries(fuzz_support PUBLIC tensorcall_serde OpenSSL::Crypto)
foreach(name IN LISTS targets)
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL ${name}.cpp)
  target_link_libraries(fuzz_${name} PRIVATE fuzz_support)
endforeach()

if(NOT TENSORCALL_SANITIZE MATCHES fuzzer)
  return()
endif()

# The layers above serde are mostly not parsers, and would double the time of the build.
set(parsers
  agents/auth/handshake.cpp rpc/message/failure.cpp rpc/references/holder_updates.cpp rpc/references/owner_table.cpp
  transport/intake.cpp transport/local_socket.cpp
  transport/shm/exporter.cpp transport/shm/gift_slab.cpp transport/shm/importer.cpp transport/shm/receive_arena.cpp
  transport/shm/send_arena.cpp transport/shm/shared_memory.cpp
  transport/shm/placement.cpp transport/shm/ring.cpp transport/shm/shared_file.cpp transport/shm/shm_connection.cpp
  transport/shm/side_channel.cpp transport/shm/slab.cpp transport/shm/slab_path.cpp transport/shm/slab_pool.cpp
  transport/stream/frame_reader.cpp transport/stream/frame_writer.cpp)
list(TRANSFORM parsers PREPEND ${PROJECT_SOURCE_DIR}/)
target_sources(fuzz_support PRIVATE ${parsers})

list(TRANSFORM targets PREPEND fuzz_)
set_property(TARGET ${targets} APPEND PROPERTY LINK_OPTIONS -fsanitize=fuzzer)
