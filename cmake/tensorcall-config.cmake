# Read by find_package(tensorcall). Defines the target tensorcall::tensorcall and, with the component
# `conformance`, tensorcall::conformance: the tests that a transport must pass.

include(CMakeFindDependencyMacro)
find_dependency(Threads)

include(${CMAKE_CURRENT_LIST_DIR}/tensorcall-targets.cmake)

if("conformance" IN_LIST tensorcall_FIND_COMPONENTS)
  find_dependency(GTest)
  include(${CMAKE_CURRENT_LIST_DIR}/tensorcall-conformance.cmake)
  set(tensorcall_conformance_FOUND TRUE)
endif()
