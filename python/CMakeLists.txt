# The extension module tensorcall._native. It is built from the layers themselves, not on the shared library,
# because it waits, encodes and fails in ways that the public C++ interface has no need of.

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  native/module.cpp)
target_link_libraries(_native PRIVATE tensorcall_agents)
