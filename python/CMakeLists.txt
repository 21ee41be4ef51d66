# The extension module tensorcall._native. It is built from the layers themselves, not on the shared library,
# because it waits, encodes and fails in ways that the public C++ interface has no need of.

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  native/agent.cpp
  native/allocations.cpp
  native/calling.cpp
  native/collectives.cpp
  native/cupy.cpp
  native/dlpack.cpp
  native/errands.cpp
  native/errors.cpp
  native/exposure.cpp
  native/file_values.cpp
  native/files.cpp
  native/from_python.cpp
  native/gateway.cpp
  native/gift.cpp
  native/gil.cpp
  native/handler.cpp
  native/landing.cpp
  native/log.cpp
  native/module.cpp
  native/numpy.cpp
  native/options.cpp
  native/pending.cpp
  native/pickle_check.cpp
  native/references.cpp
  native/reply.cpp
  native/served_call.cpp
  native/sharing.cpp
  native/snapshot.cpp
  native/spans.cpp
  native/streams.cpp
  native/thread_modes.cpp
  native/to_python.cpp
  native/torch.cpp
  native/training/clients.cpp
  native/training/embedding.cpp
  native/training/federated.cpp
  native/training/tensors.cpp
  native/write_watch.cpp)
target_link_libraries(_native PRIVATE tensorcall_training)
