find_package(nlohmann_json REQUIRED)

tensorcall_test(bench
  SOURCES bench_test.cpp ${PROJECT_SOURCE_DIR}/cli/bench/duration.cpp ${PROJECT_SOURCE_DIR}/cli/bench/echo.cpp
          ${PROJECT_SOURCE_DIR}/cli/bench/size.cpp ${PROJECT_SOURCE_DIR}/cli/bench/work.cpp
  LINKS fmt::fmt nlohmann_json::nlohmann_json)
target_compile_definitions(bench_test PRIVATE TENSORCALL_COMMAND="$<TARGET_FILE:tensorcall_cli>")
add_dependencies(bench_test tensorcall_cli)
