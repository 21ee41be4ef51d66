include(values.cmake)
tensorcall_test(runtime SOURCES backoff_test.cpp buffer_pool_test.cpp runtime_test.cpp small_object_test.cpp text_test.cpp
  LINKS tensorcall_core)
