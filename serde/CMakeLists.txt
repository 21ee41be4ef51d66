set(generated ${PROJECT_BINARY_DIR}/generated)
set(control_types ${generated}/serde/control_types.cpp ${generated}/serde/control_types.h)
add_custom_command(
  OUTPUT ${control_types}
  COMMAND ${CMAKE_COMMAND} -E make_directory ${generated}/serde
  COMMAND ${TENSORCALL_THRIFT_COMPILER} --gen cpp -out ${generated}/serde ${CMAKE_CURRENT_SOURCE_DIR}/control.thrift
  DEPENDS control.thrift
  COMMENT "Generating the control messages"
  VERBATIM)
set_source_files_properties(${control_types} PROPERTIES COMPILE_OPTIONS -w)

tensorcall_layer(serde
  SOURCES
    admission.cpp
    choice.cpp codec.cpp control.cpp descriptor.cpp pickle_body.cpp pickle_builtins.cpp pickle_reader.cpp
    pickle_stack.cpp pickle_writer.cpp preamble.cpp tensor_zip_decode.cpp tensor_zip_encode.cpp ties.cpp
    torch_symbols.cpp torch_writer.cpp utf8.cpp zip_reader.cpp zip_writer.cpp ${control_types}
    file/annotation.cpp file/archive_reader.cpp file/archive_writer.cpp file/file.cpp file/foreign.cpp
    file/index_reader.cpp file/index_writer.cpp file/input.cpp file/numpy.cpp file/output.cpp file/rebuild.cpp
    file/records.cpp
  LINKS tensorcall_core PkgConfig::tensorcall_deflate PkgConfig::tensorcall_thrift)
target_include_directories(tensorcall_serde_objects SYSTEM PUBLIC ${generated})
