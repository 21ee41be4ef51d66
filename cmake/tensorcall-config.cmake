# Read by find_package(tensorcall). Defines the target tensorcall::tensorcall.

include(CMakeFindDependencyMacro)
find_dependency(Threads)

include(${CMAKE_CURRENT_LIST_DIR}/tensorcall-targets.cmake)
