tensorcall_test(values SOURCES convert_test.cpp tensor_test.cpp value_test.cpp LINKS tensorcall_core)
