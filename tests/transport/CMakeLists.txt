tensorcall_test(transport
  SOURCES conformance.cpp conformance_cases.cpp importer_test.cpp lanes_test.cpp ring_test.cpp stream_test.cpp
          transports_test.cpp
  LINKS tensorcall_transport)
# It forks and counts mappings, so it has a process of its own.
tensorcall_test(shm SOURCES conformance.cpp shm_test.cpp LINKS tensorcall_transport)
tensorcall_test(custom_transport SOURCES custom_transport_test.cpp LINKS tensorcall)
tensorcall_test(transport_fork SOURCES fork_test.cpp LINKS tensorcall_transport)

if(TENSORCALL_HAS_TENSORPIPE)
  target_sources(transport_test PRIVATE tensorpipe_test.cpp)
  add_library(faulty_verbs SHARED faulty_verbs.cpp)
  set_target_properties(faulty_verbs PROPERTIES
    OUTPUT_NAME ibverbs SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/faulty_verbs)
endif()

if(TENSORCALL_HAS_UCX)
  target_sources(transport_test PRIVATE ucx_test.cpp)
  target_compile_definitions(tensorcall_test_main PUBLIC TENSORCALL_HAS_UCX)
endif()
