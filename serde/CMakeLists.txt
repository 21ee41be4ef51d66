set(generated ${PROJECT_BINARY_DIR}/generated)
set(control_types ${generated}/serde/control_types.cpp ${generated}/serde/control_types.h)
add_custom_command(
  OUTPUT ${control_types}
  COMMAND ${CMAKE_COMMAND} -E make_directory ${generated}/serde
  COMMAND ${TENSORCALL_THRIFT_COMPILER} --gen cpp -out ${generated}/serde
          ${CMAKE_CURRENT_SOURCE_DIR}/control/control.thrift
  DEPENDS control/control.thrift
  COMMENT "Generating the control messages"
  VERBATIM)
set_source_files_properties(${control_types} PROPERTIES COMPILE_OPTIONS -w)
# So that generating them waits for no other target.
add_custom_target(tensorcall_control_types DEPENDS ${control_types})

tensorcall_layer(serde
  SOURCES
    codec.cpp
    extension.cpp
    mode_selection.cpp
    preamble.cpp
    size_limits.cpp
    bytes/utf8.cpp
    control/control.cpp
    file/annotation.cpp
    file/archive_reader.cpp
    file/archive_writer.cpp
    file/atomic_output.cpp
    file/data_pkl_reader.cpp
    file/data_pkl_writer.cpp
    file/file.cpp
    file/identify_format.cpp
    file/input.cpp
    file/numpy.cpp
    file/rebuild.cpp
    file/records.cpp
    pickle/builtins.cpp
    pickle/lone_tensor.cpp
    pickle/message_body.cpp
    pickle/reader.cpp
    pickle/stack.cpp
    pickle/tensor_dedup.cpp
    pickle/tensor_descriptor.cpp
    pickle/writer.cpp
    torch/data_pkl_writer.cpp
    torch/dense_tensor.cpp
    torch/symbols.cpp
    torch/tensor_zip_decode.cpp
    torch/tensor_zip_encode.cpp
    zip/frame_writer.cpp
    zip/memory_reader.cpp
    ${control_types}
  LINKS tensorcall_core PkgConfig::tensorcall_deflate PkgConfig::tensorcall_thrift)
add_dependencies(tensorcall_serde_objects tensorcall_control_types)
target_include_directories(tensorcall_serde_objects SYSTEM PUBLIC ${generated})
