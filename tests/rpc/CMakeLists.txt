tensorcall_test(rpc SOURCES link_test.cpp parts_test.cpp progress_test.cpp references_test.cpp LINKS tensorcall_rpc)
