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
tensorcall_python_test(websocket ENVIRONMENT ${environment})
tensorcall_python_test(package ENVIRONMENT ${environment})
# Without ccache, it compiles the whole library again.
set_tests_properties(package PROPERTIES TIMEOUT 900)
