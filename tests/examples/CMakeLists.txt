tensorcall_python_test(examples ENVIRONMENT
  TENSORCALL=$<TARGET_FILE:tensorcall_cli>
  HELLO=$<TARGET_FILE:tensorcall_hello>
  DEMO=$<TARGET_FILE:tensorcall_demo>)
add_custom_target(examples_tests ALL DEPENDS tensorcall_cli tensorcall_hello tensorcall_demo)
