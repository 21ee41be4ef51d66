# An outside project. It takes tensorcall from SOURCE_DIR if that is set, and otherwise finds the package.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

set(settings CMAKE_BUILD_TYPE CMAKE_CXX_FLAGS CMAKE_CXX_STANDARD CMAKE_RUNTIME_OUTPUT_DIRECTORY)
foreach(setting IN LISTS settings)
  set(own_${setting} "${${setting}}")
endforeach()

if(SOURCE_DIR)
  add_subdirectory(${SOURCE_DIR} tensorcall)
else()
  find_package(tensorcall ${VERSION} REQUIRED)
endif()

add_executable(app ${PROGRAM})
target_link_libraries(app PRIVATE tensorcall::tensorcall)

foreach(setting IN LISTS settings)
  if(NOT "${${setting}}" STREQUAL "${own_${setting}}")
    message(FATAL_ERROR "tensorcall set ${setting}")
  endif()
endforeach()

function(check_target_names directory)
  get_directory_property(targets DIRECTORY ${directory} BUILDSYSTEM_TARGETS)
  list(FILTER targets EXCLUDE REGEX "^tensorcall")
  if(targets)
    message(FATAL_ERROR "these targets could clash with a parent's: ${targets}")
  endif()
  get_directory_property(children DIRECTORY ${directory} SUBDIRECTORIES)
  foreach(child IN LISTS children)
    check_target_names(${child})
  endforeach()
endfunction()

if(SOURCE_DIR)
  check_target_names(${SOURCE_DIR})
endif()
