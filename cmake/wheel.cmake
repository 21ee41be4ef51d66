# Makes a wheel independent of the packages that it was built with, once its own files are installed.

find_program(TENSORCALL_PATCHELF patchelf REQUIRED)
set(TENSORCALL_THRIFT_NOTICE /usr/share/doc/thrift-compiler/NOTICE CACHE FILEPATH "Apache Thrift's NOTICE file")

# One file of each package whose code is compiled into ours. bundle.cmake adds the shared libraries.
set(compiled_in ${nanobind_DIR}/../include/nanobind/nanobind.h)
foreach(name IN ITEMS boost/version.hpp CLI/CLI.hpp fmt/format.h nlohmann/json.hpp)
  unset(header)
  find_file(header ${name} NO_CACHE HINTS ${tensorcall_thrift_INCLUDE_DIRS})
  if(header)
    list(APPEND compiled_in ${header})
  endif()
endforeach()
if(TENSORCALL_HAS_UCX)
  list(APPEND compiled_in ${TENSORCALL_UCX_HEADERS}/ucp/api/ucp.h)
endif()
# Their notices are in their opening comments, and not among their packages' licences.
set(quoted ${nanobind_DIR}/../ext/robin_map/include/tsl/robin_map.h)
if(TENSORCALL_CUDA_INCLUDE_DIR)
  list(APPEND quoted ${TENSORCALL_CUDA_INCLUDE_DIR}/cuda.h)
endif()
# ./dev wheel sets this, and links parts of that compiler's libstdc++ statically.
list(APPEND compiled_in ${TENSORCALL_MANYLINUX_GCC})

install(CODE "
  set(extension [[$<TARGET_FILE:_native>]])
  set(library [[$<TARGET_FILE:tensorcall>]])
  set(patchelf [[${TENSORCALL_PATCHELF}]])
  set(gather_notices [[${Python_EXECUTABLE};${PROJECT_SOURCE_DIR}/tools/wheel/notices.py]])
  set(thrift_notice [[${TENSORCALL_THRIFT_NOTICE}]])
  set(compiled_in [[${compiled_in}]])
  set(manylinux [[${TENSORCALL_MANYLINUX_GCC}]])
  set(quoted [[${quoted}]])")
install(SCRIPT ${CMAKE_CURRENT_LIST_DIR}/bundle.cmake)
