# Each test_NAME.py is the CTest entry python_NAME, so that the files run side by side.

set(pytest ${Python_EXECUTABLE} -m pytest --quiet -p no:cacheprovider -p no:anyio)
set(environment PYTHONPATH=${PROJECT_BINARY_DIR}/python BUILD_DIR=${PROJECT_BINARY_DIR})

function(add_pytest name)
  add_test(NAME python_${name} COMMAND ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  # CTest gives a folder's label only to the tests that run in it.
  set_tests_properties(python_${name} PROPERTIES LABELS python TIMEOUT 600 ENVIRONMENT "${environment}")
endfunction()

if(TENSORCALL_SANITIZE)
  # The interpreter has neither library, and the sanitizer must find C++'s exceptions as it starts.
  foreach(library IN ITEMS asan stdc++)
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=lib${library}.so
                    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE)
    string(APPEND preloaded "${path} ")
  endforeach()
  list(APPEND environment "LD_PRELOAD=${preloaded}" PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0)
  # The files that work the extension module hardest and measure no memory. PyTorch is imported only twice.
  set(calls actors batches cancel collectives coroutine_flow errors futures references results
            standard_futures streams)
  set(values capture classes devices into into_borrowed numpy pickles_refused plain_data reuse torch)
  foreach(group IN ITEMS calls values)
    list(TRANSFORM ${group} REPLACE ".+" "tests/python/test_\\0.py")
    add_pytest(${group} ${pytest} ${${group}})
  endforeach()
  add_custom_target(python_tests ALL DEPENDS _native)
  return()
endif()

file(GLOB files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS test_*.py)
foreach(file IN LISTS files)
  string(REGEX REPLACE "^test_(.*)\\.py$" "\\1" name ${file})
  if(NOT name MATCHES "^cuda")
    add_pytest(${name} ${pytest} tests/python/${file})
  elseif(TENSORCALL_CUDA_INCLUDE_DIR)
    add_pytest(${name} ${Python_EXECUTABLE} tests/cuda/stand_in/with_driver --runtime $<TARGET_FILE_DIR:cuda_stand_in>
               ${pytest} tests/python/${file})
  endif()
endforeach()

if(TEST python_cuda)
  set(on_gpu python_cuda python_cuda_features python_cuda_landing python_cuda_large python_cuda_placement
             python_cuda_share python_cuda_weight_sync)
  set_tests_properties(${on_gpu} PROPERTIES LABELS "python;cuda")
  # So that CTest does not show it as passed where PyTorch can use neither a GPU nor the stand-in.
  set_tests_properties(${on_gpu} PROPERTIES SKIP_REGULAR_EXPRESSION "PyTorch finds no GPU")
endif()

# It compiles the extension again, and without ccache the whole library. The longest test starts first.
set_tests_properties(python_install PROPERTIES TIMEOUT 1200 COST 1000)
# ccache tells compilers apart by name, and pip would pick g++ where CMake picks c++.
set_property(TEST python_install APPEND PROPERTY ENVIRONMENT CXX=${CMAKE_CXX_COMPILER})

add_executable(cpp_peer cpp_peer.cpp)
target_link_libraries(cpp_peer PRIVATE tensorcall::tensorcall)

# <tensorcall/torch.h>, against the libtorch that PyTorch's wheel has.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
add_executable(libtorch_peer libtorch_peer.cpp)
target_include_directories(libtorch_peer SYSTEM PRIVATE ${torch}/include)
target_link_libraries(libtorch_peer PRIVATE tensorcall::tensorcall ${torch}/lib/libtorch_cpu.so ${torch}/lib/libc10.so)
target_link_options(libtorch_peer PRIVATE LINKER:--allow-shlib-undefined)
