# Finds cuda.h, and nothing else of the CUDA Toolkit: the driver is loaded at run time. Sets
# TENSORCALL_CUDA_INCLUDE_DIR, which is empty if the library is built without it.
#
# Nothing is cached, since pip's build environment is gone by the next build, and .venv/ is filled later.

option(TENSORCALL_CUDA "Support CUDA tensors if cuda.h is found" ON)

# The folders that have a cuda.h, best first: the Toolkit's, then that of NVIDIA's wheel, which comes with PyTorch.
function(tensorcall_cuda_candidates result)
  find_path(in_toolkit cuda.h NO_CACHE
            HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
            PATHS /usr/local/cuda /opt/cuda PATH_SUFFIXES include)
  if(Python_EXECUTABLE)
    execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
                    OUTPUT_VARIABLE module_folders)
    find_path(in_wheel cuda.h NO_CACHE NO_DEFAULT_PATH
              PATHS ${module_folders} PATH_SUFFIXES nvidia/cu13/include nvidia/cuda_runtime/include)
  endif()
  set(folders ${in_toolkit} ${in_wheel})
  list(FILTER folders EXCLUDE REGEX "-NOTFOUND$")
  set(${result} ${folders} PARENT_SCOPE)
endfunction()

function(tensorcall_choose_cuda result)
  set(problem "cuda.h was not found")
  tensorcall_cuda_candidates(folders)
  foreach(folder IN LISTS folders)
    cmake_path(APPEND folder cuda.h OUTPUT_VARIABLE header)
    file(STRINGS ${header} definition REGEX "^#define CUDA_VERSION +[0-9]+")
    string(REGEX MATCH "[0-9]+" version "${definition}")
    # For cuDeviceGetUuid_v2, which tells the parts of a partitioned GPU apart.
    if(version GREATER_EQUAL 11040)
      message(STATUS "CUDA tensors are on, with ${header}")
      set(${result} ${folder} PARENT_SCOPE)
      return()
    endif()
    set(problem "${header} is older than CUDA 11.4")
  endforeach()
  message(NOTICE "tensorcall: CUDA tensors are off, because ${problem}. To have them, set CUDAToolkit_ROOT to a "
                 "CUDA Toolkit, or Python_EXECUTABLE to an interpreter that has the package nvidia-cuda-runtime.")
endfunction()

set(TENSORCALL_CUDA_INCLUDE_DIR "")
if(TENSORCALL_CUDA)
  tensorcall_choose_cuda(TENSORCALL_CUDA_INCLUDE_DIR)
else()
  message(STATUS "CUDA tensors are off, because TENSORCALL_CUDA is")
endif()
