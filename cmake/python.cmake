# The Python package, for the interpreter that Python_EXECUTABLE names, which must have nanobind.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(python)
target_compile_definitions(_native PRIVATE TENSORCALL_VERSION="${PROJECT_VERSION}")

# PYTHONPATH=build/python gives the package. Its modules are links to the sources, so an edit takes effect at
# once, and a new module at the next build.
set(package ${PROJECT_BINARY_DIR}/python/tensorcall)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(GLOB old_links ${package}/*.py ${package}/*.pyi)
file(REMOVE ${package}/py.typed ${old_links})
set(sources ${PROJECT_SOURCE_DIR}/python/tensorcall)
file(GLOB_RECURSE modules RELATIVE ${sources} CONFIGURE_DEPENDS ${sources}/*.py ${sources}/*.pyi)
foreach(module IN LISTS modules ITEMS py.typed)
  cmake_path(GET module PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${sources}/${module} ${package}/${module} SYMBOLIC)
endforeach()
