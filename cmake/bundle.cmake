# Runs when a wheel's files are installed, with `extension`, `command` and `patchelf` set. Copies the shared
# libraries that they need into tensorcall/lib/, apart from the C and C++ runtimes.
#
# Debian's static libthrift and libuv are not position-independent, so they cannot be linked in instead.
# Each copy gets a name of its own, since a process loads one library for a name: otherwise Python's ssl
# module could be given our libcrypto.

file(GET_RUNTIME_DEPENDENCIES MODULES ${extension} EXECUTABLES ${command}
     PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|dl|gcc_s|m|pthread|rt|stdc\\+\\+)\\."
     RESOLVED_DEPENDENCIES_VAR libraries)

set(package ${CMAKE_INSTALL_PREFIX}/tensorcall)
file(MAKE_DIRECTORY ${package}/lib)

function(patch binary)
  execute_process(COMMAND ${patchelf} ${ARGN} ${binary} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(use_copies binary rpath)
  foreach(library IN LISTS libraries)
    cmake_path(GET library FILENAME name)
    patch(${binary} --replace-needed ${name} tensorcall-${name})
  endforeach()
  patch(${binary} --set-rpath ${rpath})
endfunction()

foreach(library IN LISTS libraries)
  cmake_path(GET library FILENAME name)
  set(copy ${package}/lib/tensorcall-${name})
  file(COPY_FILE ${library} ${copy})
  file(CHMOD ${copy} PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
  patch(${copy} --set-soname tensorcall-${name})
  use_copies(${copy} "$ORIGIN")
endforeach()

cmake_path(GET extension FILENAME name)
use_copies(${package}/${name} "$ORIGIN/lib")
use_copies(${package}/bin/tensorcall "$ORIGIN/../lib")
