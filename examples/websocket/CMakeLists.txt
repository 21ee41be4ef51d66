# A project of its own, which needs only the installed tensorcall, Boost's headers and GoogleTest:
#
#   cmake -S examples/websocket -B build-websocket -DCMAKE_PREFIX_PATH=~/.local
#   cmake --build build-websocket && build-websocket/conformance

cmake_minimum_required(VERSION 3.22)
project(websocket_transport LANGUAGES CXX)

find_package(tensorcall 0.3 REQUIRED COMPONENTS conformance)
find_package(Boost 1.74 CONFIG REQUIRED)

add_library(websocket_transport STATIC connection.cpp transport.cpp)
target_link_libraries(websocket_transport PUBLIC tensorcall::tensorcall PRIVATE Boost::headers)

add_executable(federated federated.cpp)
target_link_libraries(federated PRIVATE websocket_transport)

add_executable(conformance conformance_test.cpp)
target_link_libraries(conformance PRIVATE websocket_transport tensorcall::conformance GTest::gtest_main)
