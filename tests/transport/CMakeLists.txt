tensorcall_test(transport
  SOURCES conformance.cpp conformance_cases.cpp shm_test.cpp stream_test.cpp transports_test.cpp
  LINKS tensorcall_transport)
tensorcall_test(custom_transport SOURCES custom_transport_test.cpp LINKS tensorcall)
tensorcall_test(transport_fork SOURCES fork_test.cpp LINKS tensorcall_transport)
