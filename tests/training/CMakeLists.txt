# It needs private names, so it cannot share agents_support, which links the shared library.
tensorcall_test(training
  SOURCES ../agents/support.cpp average_test.cpp blocks_test.cpp clients_test.cpp embedding_test.cpp encodings_test.cpp
          swarm_test.cpp sync_test.cpp
  LINKS tensorcall_training)
