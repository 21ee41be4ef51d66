find_package(CLI11 REQUIRED)

add_executable(tensorcall_cli main.cpp launch.cpp job_environment.cpp process_tree.cpp signal_queue.cpp)
set_target_properties(tensorcall_cli PROPERTIES OUTPUT_NAME tensorcall)
target_include_directories(tensorcall_cli PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(tensorcall_cli PRIVATE TENSORCALL_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensorcall_cli PRIVATE tensorcall::tensorcall CLI11::CLI11 fmt::fmt)
# CLI11 is slow to optimise, and runs once.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)

include(bench.cmake)
include(observe.cmake)
