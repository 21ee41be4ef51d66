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

tensorcall_layer(agents
  SOURCES
    agent.cpp
    flushing.cpp
    group.cpp
    reference_network.cpp
    transport_choice.cpp
    auth/authenticator.cpp
    auth/handshake.cpp
    auth/handshake_driver.cpp
    auth/handshake_limiter.cpp
    auth/listen_ports.cpp
    clients/client.cpp
    clients/directory.cpp
    collectives/broadcast_relay.cpp
    collectives/collective_failure.cpp
    collectives/collectives.cpp
    collectives/series_retirer.cpp
    collectives/series_table.cpp
    config/addresses.cpp
    config/environment.cpp
    config/group_address.cpp
    config/launchers.cpp
    config/slurm_hosts.cpp
    config/token.cpp
    config/validate_options.cpp
    config/variables.cpp
    gateway/exports.cpp
    gateway/protocol.cpp
    gateway/server.cpp
    gateway/session.cpp
    gateway/stream.cpp
    gateway/values.cpp
    membership/control_codec.cpp
    membership/coordinator.cpp
    membership/elastic_join.cpp
    membership/event_queue.cpp
    membership/failure_detector.cpp
    membership/follower.cpp
    membership/join_as_member.cpp
    membership/join_as_root.cpp
    membership/membership.cpp
    membership/relay_link.cpp
    membership/roster_feed.cpp
    membership/roster_log.cpp
    membership/roster_relay.cpp
    membership/roster_tree.cpp
    membership/shutdown_protocol.cpp
    monitoring/machine_probe.cpp
    monitoring/metrics_endpoint.cpp
    monitoring/metrics_page.cpp
    monitoring/metrics_server.cpp
    monitoring/resource_sampler.cpp
    monitoring/stats_to_value.cpp
    monitoring/status_client.cpp
    monitoring/status_probes.cpp
    monitoring/status_server.cpp
    monitoring/status_waits.cpp
    monitoring/thread_usage.cpp
    monitoring/trace_span.cpp
    peers/dialler.cpp
    peers/lane_broker.cpp
    peers/peer_links.cpp
    peers/roster.cpp
    relay/chunks.cpp
    relay/copy.cpp
    relay/download.cpp
    relay/manifest.cpp
    relay/relay.cpp
    relay/route.cpp
    relay/upload.cpp
    rendezvous/file_store.cpp
    rendezvous/rendezvous.cpp
    rendezvous/root_address.cpp
    ${gateway_types}
  LINKS tensorcall_rpc OpenSSL::Crypto)
add_dependencies(tensorcall_agents_objects tensorcall_gateway_types)
