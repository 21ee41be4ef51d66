target_sources(tensorcall_cli PRIVATE bench.cpp bench_echo.cpp bench_pair.cpp bench_size.cpp bench_sparse.cpp
               bench_tensor_echo.cpp)
# Like main.cpp, this is all CLI11.
set_source_files_properties(bench.cpp PROPERTIES COMPILE_OPTIONS -O0)
