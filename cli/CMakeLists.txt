find_package(CLI11 REQUIRED)

add_executable(tensorcall_cli
  main.cpp
  bench/callers.cpp
  bench/command.cpp
  bench/duration.cpp
  bench/echo.cpp
  bench/pair.cpp
  bench/size.cpp
  bench/sparse.cpp
  bench/tensor_echo.cpp
  bench/work.cpp
  call/call.cpp
  common/display.cpp
  common/group_address.cpp
  common/job_record.cpp
  common/json.cpp
  doctor/doctor.cpp
  doctor/system_limits.cpp
  doctor/transport_probe.cpp
  run/job_environment.cpp
  run/labelled_output.cpp
  run/launch.cpp
  run/output_file.cpp
  run/process_tree.cpp
  run/rank_stream.cpp
  run/signal_queue.cpp
  run/supervisor.cpp
  top/screen.cpp
  top/top.cpp
  trace/merge.cpp
  trace/notable_calls.cpp
  trace/report_page.cpp
  trace/report_summary.cpp
  trace/time_split.cpp
  trace/trace_file.cpp
  trace/trace_set.cpp
  waits/wait_graph.cpp
  waits/wait_report.cpp)
set_target_properties(tensorcall_cli PROPERTIES OUTPUT_NAME tensorcall)
target_include_directories(tensorcall_cli PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(tensorcall_cli PRIVATE TENSORCALL_VERSION="${PROJECT_VERSION}")
target_link_libraries(tensorcall_cli PRIVATE tensorcall::tensorcall CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json)
# CLI11 is slow to optimise, and runs once.
set_source_files_properties(main.cpp bench/command.cpp PROPERTIES COMPILE_OPTIONS -O0)
