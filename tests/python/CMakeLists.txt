# Each test_NAME.py is the CTest entry python_NAME, unless share_process below gives it to another entry.

set(pytest ${Python_EXECUTABLE} -m pytest --quiet -p no:cacheprovider -p no:anyio)
set(environment PYTHONPATH=${PROJECT_BINARY_DIR}/python:${CMAKE_CURRENT_SOURCE_DIR}/startup
                BUILD_DIR=${PROJECT_BINARY_DIR})

file(GLOB names RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS test_*.py)
list(TRANSFORM names REPLACE "^test_(.*)\\.py$" "\\1")
if(NOT TENSORCALL_CUDA_INCLUDE_DIR)
  list(FILTER names EXCLUDE REGEX "^cuda")
endif()
if(TENSORCALL_SANITIZE)
  include(sanitized.cmake)
endif()

# add_pytest(ENTRY NAMES...) runs those files in one process.
function(add_pytest entry)
  list(TRANSFORM ARGN REPLACE ".+" "tests/python/test_\\0.py" OUTPUT_VARIABLE files)
  set(labels python)
  if(entry MATCHES "^cuda")
    set(driver ${Python_EXECUTABLE} tests/cuda/stand_in/with_driver --runtime $<TARGET_FILE_DIR:cuda_stand_in>)
    list(APPEND labels cuda)
  endif()
  add_test(NAME python_${entry} COMMAND ${driver} ${pytest} ${files} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  # CTest gives a folder's label only to the tests that run in it.
  set_tests_properties(python_${entry} PROPERTIES LABELS "${labels}" TIMEOUT 600 ENVIRONMENT "${environment}")
  if(driver)
    # So that CTest does not show it as passed where PyTorch can use neither a GPU nor the stand-in.
    set_tests_properties(python_${entry} PROPERTIES SKIP_REGULAR_EXPRESSION "PyTorch finds no GPU")
  endif()
endfunction()

# share_process(ENTRY PATTERN) spares the files that match from each importing PyTorch, which takes seconds.
function(share_process entry pattern)
  set(chosen ${names})
  list(FILTER chosen INCLUDE REGEX "^(${pattern})$")
  if(chosen)
    add_pytest(${entry} ${chosen})
    # The longest tests start first.
    set_tests_properties(python_${entry} PROPERTIES COST 100)
    list(REMOVE_ITEM names ${chosen})
    set(names ${names} PARENT_SCOPE)
  endif()
endfunction()

share_process(calls "actors|batches|collectives|connect|cpp|gateway|libtorch|streams")
share_process(results "like_pickle|results.*|thread_modes")
share_process(values "capture|files.*|into.*|memory|odd_input|torch")
share_process(embedding "embedding.*")
share_process(weight_sync "average|model_sync|weight_sync.*")
share_process(cuda "cuda|cuda_(features|landing|weight_sync)")
# These fork their ranks, so they share no process with a file that starts agents or PyTorch's threads in it.
share_process(drop_in_workers "drop_in_(faults|libraries|load|mixing|private_names|remote_module)")
share_process(drop_in_training "drop_in_(autograd|data_parallel|differential)")
share_process(examples "examples|guides|manual_python|service_examples")
foreach(name IN LISTS names)
  add_pytest(${name} ${name})
endforeach()

if(TENSORCALL_SANITIZE)
  get_directory_property(entries TESTS)
  # A test may pass though a process that it started has ended with a report. `--folders cuda` builds no module.
  set_tests_properties(${entries} PROPERTIES
    FAIL_REGULAR_EXPRESSION "ERROR: AddressSanitizer|: runtime error: "
    LABELS python
    TIMEOUT 1200)
else()
  # It compiles the extension again, and without ccache the whole library. The longest test starts first.
  set_tests_properties(python_install PROPERTIES TIMEOUT 1200 COST 1000)
  # ccache tells compilers apart by name, and pip would pick g++ where CMake picks c++.
  set_property(TEST python_install APPEND PROPERTY ENVIRONMENT CXX=${CMAKE_CXX_COMPILER})
endif()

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
