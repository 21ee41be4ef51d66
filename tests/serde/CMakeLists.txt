tensorcall_test(serde
  SOURCES
    codec_test.cpp control_test.cpp file_test.cpp lone_tensor_test.cpp
    pickle_test.cpp property_test.cpp python_forms_test.cpp python_test.cpp samples.cpp
    size_limits_test.cpp support.cpp tensor_transfer_test.cpp zip_test.cpp
  LINKS tensorcall_serde)
target_compile_definitions(serde_test PRIVATE TENSORCALL_INTEROP="${CMAKE_CURRENT_SOURCE_DIR}/interop.py")
tensorcall_test(bombs SOURCES bombs_test.cpp support.cpp LINKS tensorcall_serde tensorcall_transport)
