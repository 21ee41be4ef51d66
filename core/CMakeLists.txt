tensorcall_layer(core
  SOURCES buffer.cpp
  LINKS fmt::fmt Threads::Threads PkgConfig::tensorcall_uv)
