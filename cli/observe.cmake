target_sources(tensorcall_cli PRIVATE observe.cpp display.cpp doctor.cpp json.cpp limits.cpp probe.cpp report_page.cpp
               report_summary.cpp target.cpp top.cpp top_screen.cpp trace_file.cpp trace_output.cpp traced_run.cpp)
target_link_libraries(tensorcall_cli PRIVATE nlohmann_json::nlohmann_json)
# Like main.cpp, this is all CLI11.
set_source_files_properties(observe.cpp PROPERTIES COMPILE_OPTIONS -O0)
