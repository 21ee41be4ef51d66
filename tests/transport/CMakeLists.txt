tensorcall_test(transport
  SOURCES bulk_routes_test.cpp conformance.cpp conformance_cases.cpp importer_test.cpp lanes_test.cpp
          ring_test.cpp stream_test.cpp transports_test.cpp
  LINKS tensorcall_transport)
# It forks and counts mappings, so it has a process of its own.
tensorcall_test(shm SOURCES conformance.cpp shm_test.cpp LINKS tensorcall_transport)
tensorcall_test(custom_transport SOURCES custom_transport_test.cpp LINKS tensorcall)
tensorcall_test(transport_fork SOURCES fork_test.cpp LINKS tensorcall_transport)
tensorcall_test(large_pages SOURCES large_pages_test.cpp LINKS tensorcall_transport)
target_link_options(large_pages_test PRIVATE LINKER:--wrap=getpagesize)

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

if(TENSORCALL_HAS_UCX AND TENSORCALL_CUDA_INCLUDE_DIR)
  add_library(ucx_with_cuda MODULE ucx_with_cuda.cpp)
  target_include_directories(ucx_with_cuda PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(ucx_with_cuda SYSTEM PRIVATE ${TENSORCALL_UCX_HEADERS} ${TENSORCALL_CUDA_INCLUDE_DIR})
  # The functions that it does not replace are found through it.
  target_link_libraries(ucx_with_cuda PRIVATE -Wl,--no-as-needed -l:libucp.so.0 ${CMAKE_DL_LIBS})
  set_target_properties(ucx_with_cuda PROPERTIES CXX_VISIBILITY_PRESET default)

  add_executable(ucx_cuda_test ucx_cuda_test.cpp ../cuda/gpu.cpp)
  target_include_directories(ucx_cuda_test SYSTEM PRIVATE ${TENSORCALL_CUDA_INCLUDE_DIR})
  target_link_libraries(ucx_cuda_test PRIVATE agents_support ${CMAKE_DL_LIBS})
  target_precompile_headers(ucx_cuda_test REUSE_FROM tensorcall_test_main)
  add_dependencies(ucx_cuda_test cuda_stand_in ucx_with_cuda)
  add_test(NAME ucx_cuda
    COMMAND Python3::Interpreter ${PROJECT_SOURCE_DIR}/tests/cuda/stand_in/with_driver
            $<TARGET_FILE_DIR:cuda_stand_in> $<TARGET_FILE:ucx_cuda_test> --gtest_brief=1)
  set_tests_properties(ucx_cuda PROPERTIES
    LABELS transport
    TIMEOUT 300
    ENVIRONMENT "STAND_IN_CUDA=1;STAND_IN_CUDA_MEMORY=268435456;TENSORCALL_UCX_LIBRARY=$<TARGET_FILE:ucx_with_cuda>")
endif()
