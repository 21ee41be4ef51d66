set(generated ${PROJECT_BINARY_DIR}/generated/gateway)
set(gateway_types ${generated}/Gateway.cpp ${generated}/Gateway.h ${generated}/gateway_types.cpp
                  ${generated}/gateway_types.h)
add_custom_command(
  OUTPUT ${gateway_types}
  COMMAND ${CMAKE_COMMAND} -E make_directory ${generated}
  COMMAND ${TENSORCALL_THRIFT_COMPILER} --gen cpp:no_skeleton,moveable_types -out ${generated}
          ${CMAKE_CURRENT_SOURCE_DIR}/gateway.thrift
  DEPENDS gateway.thrift
  COMMENT "Generating the gateway's messages"
  VERBATIM)
set_source_files_properties(${gateway_types} PROPERTIES COMPILE_OPTIONS "-w;-O1")
# So that generating them waits for no other target.
add_custom_target(tensorcall_gateway_types DEPENDS ${gateway_types})

tensorcall_layer(gateway
  SOURCES exports.cpp protocol.cpp server.cpp session.cpp stream.cpp values.cpp ${gateway_types}
  LINKS tensorcall_agents)
add_dependencies(tensorcall_gateway_objects tensorcall_gateway_types)
