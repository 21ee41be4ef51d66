target_sources(tensorcall_core_objects PRIVATE convert.cpp strided.cpp)
