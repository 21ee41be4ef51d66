# It needs private names, so it cannot share agents_support, which links the shared library.
tensorcall_test(security
  SOURCES forgery_test.cpp secrecy_test.cpp strangers_test.cpp tls_peer_test.cpp wire.cpp ../agents/support.cpp
  LINKS tensorcall_agents)
# For the Wiretap.
target_link_options(security_test PRIVATE LINKER:--wrap=connect)
add_dependencies(security_test agents_peer)
