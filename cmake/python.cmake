# The Python package, for the interpreter that Python_EXECUTABLE names, which must have nanobind.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(Python_SOABI MATCHES "^cpython-[0-9]+t")
  # The extension's state is guarded by the GIL, and it reads reference counts to tell who can reach a tensor.
  message(FATAL_ERROR "tensorcall does not support free-threaded Python. Use a build of Python that has the GIL.")
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(python)
set(package ${PROJECT_BINARY_DIR}/python/tensorcall)
target_compile_definitions(_native PRIVATE TENSORCALL_VERSION="${PROJECT_VERSION}")
target_link_options(_native PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/python.map)
set_target_properties(_native PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${package}
  LINK_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/python.map)

set(idl ${PROJECT_SOURCE_DIR}/gateway/gateway.thrift)

if(SKBUILD)
  # pip is building a wheel. It adds the modules itself.
  install(TARGETS _native DESTINATION .)
  install(FILES ${idl} DESTINATION .)
  return()
endif()

# PYTHONPATH=build/python gives the package. Its modules are links to the sources, so an edit takes effect at
# once, and a new module at the next build.
set(sources ${PROJECT_SOURCE_DIR}/python/tensorcall)
file(GLOB_RECURSE modules RELATIVE ${sources} CONFIGURE_DEPENDS ${sources}/*.py ${sources}/*.pyi)
file(GLOB_RECURSE old_links ${package}/*.py ${package}/*.pyi)
file(REMOVE ${package}/bin/tensorcall ${old_links})
foreach(module IN LISTS modules ITEMS py.typed)
  cmake_path(GET module PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${sources}/${module} ${package}/${module} SYMBOLIC)
endforeach()
file(CREATE_LINK ${idl} ${package}/gateway.thrift SYMBOLIC)
if(TENSORCALL_BUILD_CLI)
  get_target_property(programs tensorcall_cli RUNTIME_OUTPUT_DIRECTORY)
  file(MAKE_DIRECTORY ${package}/bin)
  file(CREATE_LINK ${programs}/tensorcall ${package}/bin/tensorcall SYMBOLIC)
endif()
