# The library. Each layer is an object library that links only the layers below it. Together they make
# the shared library, which exports the public headers' names alone.

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
if(fmt_VERSION VERSION_GREATER_EQUAL 12)
  # Otherwise <fmt/core.h> no longer declares fmt::format.
  add_compile_definitions(FMT_DEPRECATED_HEAVY_CORE)
endif()
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto SSL)
find_package(PkgConfig REQUIRED)
pkg_check_modules(tensorcall_uv REQUIRED IMPORTED_TARGET libuv)
pkg_check_modules(tensorcall_thrift REQUIRED IMPORTED_TARGET thrift)
find_program(TENSORCALL_THRIFT_COMPILER thrift REQUIRED)
pkg_check_modules(tensorcall_deflate QUIET IMPORTED_TARGET libdeflate)
if(NOT tensorcall_deflate_FOUND)
  # Older releases have no pkg-config file.
  find_library(TENSORCALL_DEFLATE_LIBRARY deflate REQUIRED)
  add_library(PkgConfig::tensorcall_deflate INTERFACE IMPORTED)
  target_link_libraries(PkgConfig::tensorcall_deflate INTERFACE ${TENSORCALL_DEFLATE_LIBRARY})
endif()

option(TENSORCALL_TENSORPIPE "Build the transport over TensorPipe if that is found" ON)
set(TENSORCALL_HAS_TENSORPIPE OFF)
if(TENSORCALL_TENSORPIPE)
  # Debian's package has no TensorpipeConfig.cmake.
  find_library(TENSORCALL_TENSORPIPE_LIBRARY tensorpipe)
  find_path(TENSORCALL_TENSORPIPE_HEADERS tensorpipe/tensorpipe.h)
  if(TENSORCALL_TENSORPIPE_LIBRARY AND TENSORCALL_TENSORPIPE_HEADERS)
    set(TENSORCALL_HAS_TENSORPIPE ON)
    add_library(tensorcall_tensorpipe INTERFACE IMPORTED)
    target_link_libraries(tensorcall_tensorpipe INTERFACE ${TENSORCALL_TENSORPIPE_LIBRARY})
    target_include_directories(tensorcall_tensorpipe INTERFACE ${TENSORCALL_TENSORPIPE_HEADERS})
  endif()
endif()

option(TENSORCALL_UCX "Build the transport over UCX if its headers are found" ON)
set(TENSORCALL_HAS_UCX OFF)
if(TENSORCALL_UCX)
  # The library itself is loaded at run time.
  find_path(TENSORCALL_UCX_HEADERS ucp/api/ucp.h)
  if(TENSORCALL_UCX_HEADERS)
    # Older headers may lack what the transport uses.
    file(STRINGS ${TENSORCALL_UCX_HEADERS}/ucp/api/ucp_version.h ucx_minor REGEX "define UCP_API_MINOR")
    if(ucx_minor MATCHES "([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 13)
      set(TENSORCALL_HAS_UCX ON)
    endif()
  endif()
endif()

add_library(tensorcall SHARED)
add_library(tensorcall::tensorcall ALIAS tensorcall)
target_compile_features(tensorcall PUBLIC cxx_std_20)
target_link_libraries(tensorcall PUBLIC Threads::Threads)
target_include_directories(tensorcall PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_options(tensorcall PRIVATE
  LINKER:--no-undefined LINKER:-Bsymbolic-functions LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)
set_target_properties(tensorcall PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/exports.map)

# tensorcall_layer(NAME SOURCES files... LINKS targets...) builds a layer into the library. It also makes
# the static library tensorcall_NAME, through which tests and benchmarks reach the layer's private names.
function(tensorcall_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINKS")
  set(objects tensorcall_${name}_objects)
  add_library(${objects} OBJECT ${arg_SOURCES})
  target_include_directories(${objects} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(${objects} PRIVATE -fno-semantic-interposition -fno-plt)
  target_link_libraries(${objects} PUBLIC ${arg_LINKS})
  add_library(tensorcall_${name} STATIC EXCLUDE_FROM_ALL)
  target_link_libraries(tensorcall_${name} PUBLIC ${objects})
  target_link_libraries(tensorcall PRIVATE ${objects})
endfunction()

add_subdirectory(core)
add_subdirectory(serde)
add_subdirectory(transport)
add_subdirectory(rpc)
add_subdirectory(agents)
add_subdirectory(gateway)
add_subdirectory(training)

# A small call passes through some hundred short functions of these layers. GCC stops inlining early in a unit
# as large as a layer, which costs that call a sixth of its time.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT TENSORCALL_SANITIZE)
  set_property(TARGET tensorcall_core_objects tensorcall_serde_objects tensorcall_transport_objects
                      tensorcall_rpc_objects
               APPEND PROPERTY COMPILE_OPTIONS --param=inline-unit-growth=400 --param=max-inline-insns-auto=120
                                               --param=large-stack-frame-growth=4000)
endif()
