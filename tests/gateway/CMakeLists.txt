# The client is generated as any user's would be, and shares no code with the library's own.
set(stock ${CMAKE_CURRENT_BINARY_DIR}/stock)
set(client ${stock}/Gateway.cpp ${stock}/Gateway.h ${stock}/gateway_types.cpp ${stock}/gateway_types.h)
set(idl ${PROJECT_SOURCE_DIR}/gateway/gateway.thrift)
add_custom_command(
  OUTPUT ${client}
  COMMAND ${CMAKE_COMMAND} -E make_directory ${stock}
  COMMAND ${TENSORCALL_THRIFT_COMPILER} --gen cpp -out ${stock} ${idl}
  DEPENDS ${idl}
  VERBATIM)
set_source_files_properties(${client} PROPERTIES COMPILE_OPTIONS -w SKIP_PRECOMPILE_HEADERS ON)

tensorcall_test(gateway SOURCES gateway_test.cpp ${client} LINKS agents_support PkgConfig::tensorcall_thrift)
target_include_directories(gateway_test SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
# So that generating them waits for no other target.
add_custom_target(gateway_stock_client DEPENDS ${client})
add_dependencies(gateway_test gateway_stock_client)
