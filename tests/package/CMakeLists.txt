tensorcall_python_test(exports ENVIRONMENT LIBRARY=$<TARGET_FILE:tensorcall> NM=${CMAKE_NM})

set(binaries $<TARGET_FILE:tensorcall>:$<TARGET_FILE:tensorcall_cli>)
if(TENSORCALL_BUILD_PYTHON)
  string(APPEND binaries :$<TARGET_FILE:_native>)
endif()
tensorcall_python_test(cuda_build ENVIRONMENT BINARIES=${binaries} CMAKE=${CMAKE_COMMAND} NM=${CMAKE_NM})

set(environment
  BUILD_DIR=${PROJECT_BINARY_DIR}
  CMAKE=${CMAKE_COMMAND}
  "CMAKE_GENERATOR=${CMAKE_GENERATOR}"
  CXX=${CMAKE_CXX_COMPILER}
  TENSORCALL=$<TARGET_FILE:tensorcall_cli>
  VERSION=${PROJECT_VERSION})
tensorcall_python_test(websocket ENVIRONMENT ${environment} PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/python)
tensorcall_python_test(package ENVIRONMENT ${environment})
# Without ccache, it compiles the whole library again.
set_tests_properties(package PROPERTIES TIMEOUT 900)

# Never built here. It gives clang-tidy the flags of the outside project, where Boost 1.74 must be told that this
# Clang has coroutines.
file(GLOB websocket ${PROJECT_SOURCE_DIR}/examples/websocket/*.cpp)
add_library(websocket_for_lint OBJECT EXCLUDE_FROM_ALL ${websocket})
target_include_directories(websocket_for_lint PRIVATE ${PROJECT_SOURCE_DIR}/tests/transport)
target_compile_definitions(websocket_for_lint PRIVATE BOOST_ASIO_HAS_CO_AWAIT BOOST_ASIO_HAS_STD_COROUTINE)
target_link_libraries(websocket_for_lint PRIVATE tensorcall)

# Likewise. test_install.py and ./dev wheel --check build it against a wheel.
add_library(runtime_for_lint OBJECT EXCLUDE_FROM_ALL runtime.cpp)
target_link_libraries(runtime_for_lint PRIVATE tensorcall)
