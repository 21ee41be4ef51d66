add_library(resources_shortage OBJECT shortage.cpp)
target_include_directories(resources_shortage PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(resources_shortage PUBLIC tensorcall ${CMAKE_DL_LIBS})

foreach(program crowd rank starter)
  add_executable(resources_${program} ${program}.cpp)
  target_link_libraries(resources_${program} PRIVATE resources_shortage)
endforeach()
# It makes millions of calls.
target_compile_options(resources_rank PRIVATE -O1)

tensorcall_test(resources
  SOURCES leftovers_test.cpp shortage_test.cpp steady_test.cpp support.cpp
  LINKS agents_support
  TIMEOUT 900)
add_dependencies(resources_test resources_rank resources_starter)

tensorcall_test(scale SOURCES scale_test.cpp LINKS agents_support)
add_dependencies(scale_test resources_crowd)
# Its processes would starve those of any other test.
set_tests_properties(scale PROPERTIES RUN_SERIAL ON)
