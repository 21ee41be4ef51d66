foreach(name IN ITEMS run run_labels run_restarts)
  tensorcall_python_test(${name} ENVIRONMENT TENSORCALL=$<TARGET_FILE:tensorcall_cli> VERSION=${PROJECT_VERSION})
endforeach()

add_library(stand_in_nvml MODULE stand_in_nvml.cpp)
set_target_properties(stand_in_nvml PROPERTIES
  OUTPUT_NAME nvidia-ml SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY nvml CXX_VISIBILITY_PRESET default)

include(bench.cmake)
