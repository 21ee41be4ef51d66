include(values.cmake)
