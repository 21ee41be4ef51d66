tensorcall_layer(core
  SOURCES
    buffer.cpp
    buffer_pool.cpp
    copy.cpp
    copy_crew.cpp
    dtype.cpp
    event_loop.cpp
    fork.cpp
    interruption.cpp
    logger.cpp
    recycled.cpp
    system.cpp
    tensor.cpp
    timer.cpp
    value.cpp
  LINKS fmt::fmt Threads::Threads PkgConfig::tensorcall_uv)
include(values.cmake)
