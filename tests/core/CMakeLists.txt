include(values.cmake)
tensorcall_test(runtime SOURCES runtime_test.cpp LINKS tensorcall_core)
