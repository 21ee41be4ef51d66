set(generated ${PROJECT_BINARY_DIR}/generated/agents/gateway)
set(gateway_types ${generated}/Gateway.cpp ${generated}/Gateway.h ${generated}/gateway_types.cpp
                  ${generated}/gateway_types.h)
add_custom_command(
  OUTPUT ${gateway_types}
  COMMAND ${CMAKE_COMMAND} -E make_directory ${generated}
  COMMAND ${TENSORCALL_THRIFT_COMPILER} --gen cpp:no_skeleton,moveable_types -out ${generated}
          ${CMAKE_CURRENT_SOURCE_DIR}/gateway/gateway.thrift
  DEPENDS gateway/gateway.thrift
  COMMENT "Generating the gateway's messages"
  VERBATIM)
set_source_files_properties(${gateway_types} PROPERTIES COMPILE_OPTIONS "-w;-O1")
# So that generating them waits for no other target.
add_custom_target(tensorcall_gateway_types DEPENDS ${gateway_types})
set(gateway gateway/exports.cpp gateway/protocol.cpp gateway/server.cpp gateway/session.cpp gateway/stream.cpp
            gateway/values.cpp)

tensorcall_layer(agents
  SOURCES
    addresses.cpp
    agent.cpp
    attempt.cpp
    authenticator.cpp
    collectives.cpp
    coordinator.cpp
    dialler.cpp
    environment.cpp
    file_store.cpp
    flushing.cpp
    follower.cpp
    founding.cpp
    group.cpp
    handshake.cpp
    host_list.cpp
    joining.cpp
    launchers.cpp
    listening.cpp
    lobby.cpp
    locator.cpp
    mailbox.cpp
    membership.cpp
    observer.cpp
    peers.cpp
    pursuit.cpp
    reception.cpp
    referencing.cpp
    rendezvous.cpp
    roster.cpp
    rounds.cpp
    settings.cpp
    stats_value.cpp
    survey.cpp
    token.cpp
    trace_span.cpp
    transport_choice.cpp
    variables.cpp
    watched.cpp
    ${gateway}
    ${gateway_types}
  LINKS tensorcall_rpc OpenSSL::Crypto)
add_dependencies(tensorcall_agents_objects tensorcall_gateway_types)
