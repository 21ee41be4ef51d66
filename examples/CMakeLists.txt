# Programs to copy from. Start them with `tensorcall run`.

foreach(name hello demo)
  add_executable(tensorcall_${name} ${name}.cpp)
  set_target_properties(tensorcall_${name} PROPERTIES OUTPUT_NAME ${name})
  target_link_libraries(tensorcall_${name} PRIVATE tensorcall::tensorcall)
endforeach()
