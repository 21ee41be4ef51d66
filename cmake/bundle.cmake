# Runs when a wheel's files are installed, with the variables that wheel.cmake sets. Copies the shared libraries
# that they need into lib/, apart from the C and C++ runtimes, and the notices of others' code into notices/.
#
# Debian's static libthrift and libuv are not position-independent, so they cannot be linked in instead.
# Each copy gets a name of its own, since a process loads one library for a name: otherwise Python's ssl
# module could be given our libcrypto.

# The command needs only what the library does.
file(GET_RUNTIME_DEPENDENCIES MODULES ${extension} LIBRARIES ${library}
     PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|dl|gcc_s|m|pthread|rt)\\."
     RESOLVED_DEPENDENCIES_VAR dependencies)

# A compiler outside the system's folders, such as conda's, has a C++ runtime of its own there. Python finds it for
# the extension, but the command and users' programs must be told.
set(runtime ${dependencies})
list(FILTER runtime INCLUDE REGEX "/libstdc\\+\\+\\.[^/]*$")
list(REMOVE_ITEM dependencies ${runtime})
set(runtime_rpath "")
if(runtime AND NOT runtime MATCHES "^(/usr)?/lib" AND NOT manylinux)
  cmake_path(GET runtime PARENT_PATH runtime_folder)
  set(runtime_rpath :${runtime_folder})
endif()

set(package ${CMAKE_INSTALL_PREFIX})

function(patch binary)
  execute_process(COMMAND ${patchelf} ${ARGN} ${binary} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(use_copies binary rpath)
  foreach(dependency IN LISTS dependencies)
    cmake_path(GET dependency FILENAME name)
    patch(${binary} --replace-needed ${name} tensorcall-${name})
  endforeach()
  # RPATH, because a RUNPATH makes the loader ignore the interpreter's own RPATH. conda's Python would then get the
  # system's libstdc++ through us, which is too old for the packages that it imports later.
  patch(${binary} --remove-rpath)
  patch(${binary} --force-rpath --set-rpath ${rpath})
endfunction()

foreach(dependency IN LISTS dependencies)
  cmake_path(GET dependency FILENAME name)
  set(copy ${package}/lib/tensorcall-${name})
  file(COPY_FILE ${dependency} ${copy})
  file(CHMOD ${copy} PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
  patch(${copy} --set-soname tensorcall-${name})
  use_copies(${copy} "$ORIGIN")
endforeach()

cmake_path(GET extension FILENAME name)
use_copies(${package}/${name} "$ORIGIN/lib")
cmake_path(GET library FILENAME name)
use_copies(${package}/lib/${name} "$ORIGIN${runtime_rpath}")
use_copies(${package}/bin/tensorcall "$ORIGIN/../lib${runtime_rpath}")

execute_process(COMMAND ${gather_notices} ${package}/notices ${dependencies} ${compiled_in} --quote ${quoted}
                        --thrift-notice ${thrift_notice}
                COMMAND_ERROR_IS_FATAL ANY)
