# The CTest entries of the Python tests under AddressSanitizer. A new file needs no line here.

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
list(TRANSFORM environment REPLACE "^PYTHONPATH=.*" "\\0:${CMAKE_CURRENT_LIST_DIR}")
list(APPEND environment "LD_PRELOAD=${preloaded}" PYTHONMALLOC=malloc)
# Python frees little at its exit, and the stand-in for CUDA's runtime is preloaded before the sanitizer.
string(JOIN : options suppressions='${PROJECT_SOURCE_DIR}/tests/asan.supp' detect_leaks=0 verify_asan_link_order=0
       allocator_may_return_null=1 quarantine_size_mb=64)
list(APPEND environment ASAN_OPTIONS=${options})
# A report ends the process, and would be lost with all else that pytest had captured from descriptor 2.
list(APPEND pytest --capture=sys)

# share_process(ENTRY PATTERN) spares the files that match from each importing PyTorch, which takes seconds here.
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
share_process(weight_sync "average|clients|model_sync|weight_sync.*")
share_process(drop_in_workers "drop_in_(faults|load|private_names|remote_module)")
share_process(cuda "cuda|cuda_(features|landing|weight_sync)")
foreach(name IN LISTS names)
  add_pytest(${name} ${name})
endforeach()

get_directory_property(entries TESTS)
# A test may pass though a process that it started has ended with a report. `--folders cuda` builds no module.
set_tests_properties(${entries} PROPERTIES
  FAIL_REGULAR_EXPRESSION "ERROR: AddressSanitizer|: runtime error: "
  LABELS python
  TIMEOUT 1200)

add_custom_target(python_tests ALL DEPENDS _native tensorcall_cli)
foreach(stand_in IN ITEMS cuda_stand_in cuda_stand_in_runtime faulty_verbs stand_in_nvml)
  if(TARGET ${stand_in})
    add_dependencies(python_tests ${stand_in})
  endif()
endforeach()
