# Finds cuda.h, and nothing else of the CUDA Toolkit: the driver is loaded at run time. Sets
# TENSORCALL_CUDA_INCLUDE_DIR, which is false if the library is built without it.

option(TENSORCALL_CUDA "Support CUDA tensors if cuda.h is found" ON)

if(TENSORCALL_CUDA)
  find_path(TENSORCALL_CUDA_INCLUDE_DIR cuda.h
            HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
            PATHS /usr/local/cuda /opt/cuda PATH_SUFFIXES include)
else()
  set(TENSORCALL_CUDA_INCLUDE_DIR "")
endif()
