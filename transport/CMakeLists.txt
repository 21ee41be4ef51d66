tensorcall_layer(transport
  SOURCES
    intake.cpp
    local_socket.cpp
    socket_listener.cpp
    bulk/bulk_routes.cpp
    bulk/wire.cpp
    cuda/cuda_transport.cpp
    cuda/device_path.cpp
    cuda/gpu.cpp
    cuda/ipc/exporter.cpp
    cuda/ipc/handle_socket.cpp
    cuda/ipc/importer.cpp
    cuda/memory/direct_buffer.cpp
    cuda/memory/event_poller.cpp
    cuda/memory/fence.cpp
    cuda/memory/gather.cpp
    cuda/memory/memory.cpp
    cuda/memory/pinned.cpp
    cuda/memory/pool.cpp
    cuda/nvml.cpp
    cuda/protocol/item.cpp
    cuda/protocol/pending_tensors.cpp
    cuda/protocol/receiver.cpp
    cuda/protocol/route.cpp
    cuda/protocol/sender.cpp
    cuda/protocol/staged.cpp
    cuda/protocol/streamer.cpp
    cuda/protocol/task_inbox.cpp
    lanes/arrivals.cpp
    lanes/departures.cpp
    lanes/lane.cpp
    lanes/lane_path.cpp
    lanes/lane_set.cpp
    lanes/lane_threads.cpp
    self/self_connection.cpp
    shm/exporter.cpp
    shm/gift_slab.cpp
    shm/importer.cpp
    shm/placement.cpp
    shm/receive_arena.cpp
    shm/ring.cpp
    shm/send_arena.cpp
    shm/shared_file.cpp
    shm/shared_memory.cpp
    shm/shm_connection.cpp
    shm/shm_transport.cpp
    shm/side_channel.cpp
    shm/slab.cpp
    shm/slab_path.cpp
    shm/slab_pool.cpp
    stream/frame_reader.cpp
    stream/frame_writer.cpp
    tcp/packed_spans.cpp
    tcp/tcp_socket.cpp
    tcp/tcp_transport.cpp
    tcp/tls_connection.cpp
    tcp/tls_key.cpp
    tcp/tls_stream.cpp
  LINKS tensorcall_core OpenSSL::SSL PkgConfig::tensorcall_deflate ${CMAKE_DL_LIBS})

if(TENSORCALL_CUDA_INCLUDE_DIR)
  set(driver cuda/driver/api.cpp cuda/driver/blocks.cpp cuda/driver/copy_kernel.cpp cuda/driver/driver_gpu.cpp)
  set_source_files_properties(${driver} PROPERTIES COMPILE_OPTIONS "-isystem;${TENSORCALL_CUDA_INCLUDE_DIR}")
  target_sources(tensorcall_transport_objects PRIVATE ${driver})
else()
  target_sources(tensorcall_transport_objects PRIVATE cuda/no_driver.cpp)
endif()

if(TENSORCALL_HAS_TENSORPIPE)
  target_sources(tensorcall_transport_objects PRIVATE
    tensorpipe/back_end.cpp
    tensorpipe/infiniband.cpp
    tensorpipe/message_codec.cpp
    tensorpipe/pipe.cpp
    tensorpipe/pipe_context.cpp
    tensorpipe/pipe_path.cpp
    tensorpipe/tensorpipe_transport.cpp
    tensorpipe/unacked_frames.cpp)
  target_link_libraries(tensorcall_transport_objects PUBLIC tensorcall_tensorpipe)
else()
  target_sources(tensorcall_transport_objects PRIVATE tensorpipe/no_tensorpipe.cpp)
endif()

target_sources(tensorcall_transport_objects PRIVATE ucx/rdma_ports.cpp)
if(TENSORCALL_HAS_UCX)
  set(ucx ucx/inbox.cpp ucx/library.cpp ucx/outbox.cpp ucx/session.cpp ucx/ucx_connection.cpp
          ucx/ucx_transport.cpp ucx/worker.cpp)
  # A unit of their own keeps UCX's macros from the other back ends.
  add_library(tensorcall_ucx_objects OBJECT ${ucx})
  target_include_directories(tensorcall_ucx_objects SYSTEM PRIVATE ${TENSORCALL_UCX_HEADERS})
  target_link_libraries(tensorcall_ucx_objects PRIVATE tensorcall_core)
  target_sources(tensorcall_transport PRIVATE $<TARGET_OBJECTS:tensorcall_ucx_objects>)
  target_sources(tensorcall PRIVATE $<TARGET_OBJECTS:tensorcall_ucx_objects>)
else()
  target_sources(tensorcall_transport_objects PRIVATE ucx/no_ucx.cpp)
endif()
