# The extension module tensorcall._native. It is built from the layers themselves, not on the shared library,
# because it waits, encodes and fails in ways that the public C++ interface has no need of.

if(TENSORCALL_SANITIZE)
  # Its reports need the names and the line numbers.
  set(keep_symbols NOSTRIP)
endif()

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${keep_symbols}
  native/agent.cpp
  native/calling.cpp
  native/collectives.cpp
  native/convert/cupy.cpp
  native/convert/dlpack.cpp
  native/convert/file_values.cpp
  native/convert/from_python.cpp
  native/convert/landing.cpp
  native/convert/numpy.cpp
  native/convert/pickle_check.cpp
  native/convert/targets.cpp
  native/convert/to_python.cpp
  native/convert/torch.cpp
  native/errors.cpp
  native/files.cpp
  native/gateway.cpp
  native/gil.cpp
  native/gil_task_queue.cpp
  native/log.cpp
  native/memory/allocations.cpp
  native/memory/gift.cpp
  native/memory/sharing.cpp
  native/memory/streams.cpp
  native/module.cpp
  native/options.cpp
  native/pending.cpp
  native/references.cpp
  native/serve/responder.cpp
  native/serve/exposure.cpp
  native/serve/handler.cpp
  native/serve/reply.cpp
  native/serve/served_call.cpp
  native/serve/snapshot.cpp
  native/serve/stack_reader.cpp
  native/serve/thread_modes.cpp
  native/serve/write_watch.cpp
  native/spans.cpp
  native/stream.cpp
  native/training/accelerator.cpp
  native/training/average.cpp
  native/training/clients.cpp
  native/training/embedding.cpp
  native/training/model_sync.cpp
  native/training/runs.cpp
  native/training/tensors.cpp)
target_link_libraries(_native PRIVATE tensorcall_gateway tensorcall_training)
