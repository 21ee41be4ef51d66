tensorcall_python_test(run ENVIRONMENT TENSORCALL=$<TARGET_FILE:tensorcall_cli> VERSION=${PROJECT_VERSION})
include(bench.cmake)
