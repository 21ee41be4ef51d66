# Each test_NAME.py is the CTest entry python_NAME, so that the files run side by side.

file(GLOB files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS test_*.py)
set(environment PYTHONPATH=${PROJECT_BINARY_DIR}/python BUILD_DIR=${PROJECT_BINARY_DIR})
if(TENSORCALL_SANITIZE)
  # Those that work the extension module hardest, and neither measure memory nor run other programs.
  list(FILTER files INCLUDE REGEX "^test_(cancel|capture|classes|collectives|coroutine_flow|drop_in_faults|errors|\
files_refused|finalizers|futures|into|numpy|odd_input|pickles_refused|plain_data|references|results|torch)\\.py$")
  # The interpreter has neither library, and the sanitizer must find C++'s exceptions as it starts.
  foreach(library IN ITEMS asan stdc++)
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=lib${library}.so
                    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE)
    string(APPEND preloaded "${path} ")
  endforeach()
  list(APPEND environment "LD_PRELOAD=${preloaded}" PYTHONMALLOC=malloc
                          ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1)
endif()
foreach(file IN LISTS files)
  string(REGEX REPLACE "^test_(.*)\\.py$" "python_\\1" name ${file})
  set(pytest ${Python_EXECUTABLE} -m pytest --quiet -p no:cacheprovider tests/python/${file})
  if(name MATCHES "^python_cuda")
    if(NOT TENSORCALL_CUDA_INCLUDE_DIR)
      continue()
    endif()
    list(PREPEND pytest ${Python_EXECUTABLE} tests/cuda/stand_in/with_driver --runtime $<TARGET_FILE_DIR:cuda_stand_in>)
  endif()
  add_test(NAME ${name} COMMAND ${pytest} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 ENVIRONMENT "${environment}")
endforeach()
if(TENSORCALL_SANITIZE)
  return()
endif()

if(TEST python_cuda)
  set(on_gpu python_cuda python_cuda_landing python_cuda_large python_cuda_placement)
  set_tests_properties(${on_gpu} PROPERTIES LABELS cuda)
  # So that CTest does not show it as passed where PyTorch can use neither a GPU nor the stand-in.
  set_tests_properties(${on_gpu} PROPERTIES SKIP_REGULAR_EXPRESSION "PyTorch finds no GPU")
endif()

# It compiles the extension again, and without ccache the whole library. The longest test starts first.
set_tests_properties(python_install PROPERTIES TIMEOUT 1200 COST 1000)
# ccache tells compilers apart by name, and pip would pick g++ where CMake picks c++.
set_property(TEST python_install APPEND PROPERTY ENVIRONMENT CXX=${CMAKE_CXX_COMPILER})

add_executable(cpp_peer cpp_peer.cpp)
target_link_libraries(cpp_peer PRIVATE tensorcall::tensorcall)
