tensorcall_test(rpc SOURCES parts_test.cpp LINKS tensorcall_rpc)
