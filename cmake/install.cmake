# The installed package. It can be moved as a whole, and a program that uses it needs no other package's
# headers: every dependency is private to the shared library.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tensorcall)

set(name_link "")
if(SKBUILD AND TENSORCALL_BUILD_PYTHON)
  # A wheel cannot hold links, so each further name of the library would be a copy.
  get_target_property(soversion tensorcall SOVERSION)
  set_target_properties(tensorcall PROPERTIES VERSION ${soversion})
  set(name_link NAMELINK_SKIP)
endif()
install(TARGETS tensorcall EXPORT tensorcall LIBRARY ${name_link} INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/tensorcall TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/gateway/gateway.thrift DESTINATION ${CMAKE_INSTALL_DATADIR}/tensorcall)

# As sources, since a program has one GoogleTest, which must be its own.
set(suite ${CMAKE_INSTALL_DATADIR}/tensorcall/conformance)
set(suite_sources conformance.cpp conformance_cases.cpp)
add_library(tensorcall_conformance INTERFACE)
set_target_properties(tensorcall_conformance PROPERTIES EXPORT_NAME conformance)
target_link_libraries(tensorcall_conformance INTERFACE tensorcall $<INSTALL_INTERFACE:GTest::gtest>)
foreach(file IN LISTS suite_sources ITEMS conformance.h)
  install(FILES ${PROJECT_SOURCE_DIR}/tests/transport/${file} DESTINATION ${suite})
  target_sources(tensorcall_conformance INTERFACE $<INSTALL_INTERFACE:${suite}/${file}>)
endforeach()
install(TARGETS tensorcall_conformance EXPORT tensorcall_conformance INCLUDES DESTINATION ${suite})
install(EXPORT tensorcall_conformance NAMESPACE tensorcall:: FILE tensorcall-conformance.cmake DESTINATION ${package_dir})

install(EXPORT tensorcall NAMESPACE tensorcall:: FILE tensorcall-targets.cmake DESTINATION ${package_dir})

# A new minor version changes the soname, but sources written for an older one still compile.
write_basic_package_version_file(tensorcall-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/tensorcall-config.cmake ${PROJECT_BINARY_DIR}/tensorcall-config-version.cmake
        DESTINATION ${package_dir})

if(TENSORCALL_BUILD_CLI)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_property(TARGET tensorcall_cli APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
  target_compile_definitions(tensorcall_cli PRIVATE TENSORCALL_BIN_TO_CMAKE_DIR="${bin_to_lib}/cmake/tensorcall")
  install(TARGETS tensorcall_cli)
endif()
