add_executable(agents_peer peer.cpp)
target_link_libraries(agents_peer PRIVATE tensorcall)

add_library(agents_support STATIC support.cpp)
target_link_libraries(agents_support PUBLIC tensorcall tensorcall_test_main)
target_precompile_headers(agents_support REUSE_FROM tensorcall_test_main)
add_dependencies(agents_support agents_peer)

tensorcall_test(agents
  SOURCES calls_test.cpp deadlocks_test.cpp flow_test.cpp futures_test.cpp joining_test.cpp lease_test.cpp
          processes_test.cpp references_test.cpp share_test.cpp shutdown_test.cpp stats_test.cpp
  LINKS agents_support)
tensorcall_test(services
  SOURCES actors_test.cpp batches_test.cpp clients_test.cpp streams_test.cpp
  LINKS agents_support)
tensorcall_test(capture SOURCES capture_test.cpp into_test.cpp LINKS agents_support)
tensorcall_test(collectives SOURCES collectives_test.cpp internal_calls_test.cpp waits_test.cpp LINKS agents_support)
tensorcall_test(deleters SOURCES deleters_test.cpp LINKS agents_support)
tensorcall_test(faults SOURCES elastic_test.cpp endings_test.cpp faults_test.cpp LINKS agents_support)
tensorcall_test(handshake SOURCES handshake_test.cpp LINKS tensorcall_agents)
tensorcall_test(huge SOURCES huge_test.cpp LINKS agents_support)
# These need private names, so they cannot share agents_support, which links the shared library.
tensorcall_test(agent_parts
  SOURCES collective_memory_test.cpp peer_links_test.cpp relay_test.cpp support.cpp
  LINKS tensorcall_agents ${CMAKE_DL_LIBS})
add_dependencies(agent_parts_test agents_peer)
tensorcall_test(rendezvous
  SOURCES control_codec_test.cpp host_names_test.cpp launchers_test.cpp listening_test.cpp rendezvous_test.cpp
    support.cpp
  LINKS tensorcall_agents ${CMAKE_DL_LIBS})
tensorcall_test(fork SOURCES fork_test.cpp LINKS agents_support)
