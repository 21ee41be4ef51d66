# Which Python tests run under AddressSanitizer, and in what environment. A new file needs no line here.

# These run no code of the extension module.
list(REMOVE_ITEM names actor_types manual site)
# These build or pack the library again, without the sanitizer.
list(REMOVE_ITEM names gpu_bundle install)
# These test benchmarks, launchers and other hosts, whose programs would all inherit the preloaded sanitizer.
list(REMOVE_ITEM names bench gpu_bench gpu_weight_sync_bench kubernetes launchers plug_ins slurm)

# The interpreter has neither library, and the sanitizer must find C++'s exceptions as it starts.
foreach(library IN ITEMS asan stdc++)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=lib${library}.so
                  OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE)
  string(APPEND preloaded "${path} ")
endforeach()
list(APPEND environment "LD_PRELOAD=${preloaded}")
# Python frees little at its exit, and the stand-in for CUDA's runtime is preloaded before the sanitizer.
string(JOIN : options suppressions='${PROJECT_SOURCE_DIR}/tests/asan.supp' detect_leaks=0 verify_asan_link_order=0
       allocator_may_return_null=1 quarantine_size_mb=64)
list(APPEND environment ASAN_OPTIONS=${options})
# A report ends the process, and would be lost with all else that pytest had captured from descriptor 2.
list(APPEND pytest --capture=sys)

add_custom_target(python_tests ALL DEPENDS _native tensorcall_cli)
foreach(stand_in IN ITEMS cuda_stand_in cuda_stand_in_runtime faulty_verbs stand_in_nvml)
  if(TARGET ${stand_in})
    add_dependencies(python_tests ${stand_in})
  endif()
endforeach()
