pkg_check_modules(tensorcall_zstd REQUIRED IMPORTED_TARGET libzstd)

tensorcall_layer(training
  SOURCES
    average.cpp
    clients/assignment.cpp
    clients/sampling.cpp
    clients/shard_cache.cpp
    clients/shared_dataset.cpp
    condition.cpp
    embedding/batch.cpp
    embedding/checkpoint.cpp
    embedding/held_table.cpp
    embedding/hold.cpp
    embedding/part.cpp
    embedding/restart_detector.cpp
    embedding/row_index.cpp
    embedding/rows.cpp
    embedding/server.cpp
    embedding/spec.cpp
    embedding/state.cpp
    embedding/steps.cpp
    embedding/table.cpp
    floats.cpp
    layout.cpp
    mean.cpp
    service.cpp
    sync/blocks.cpp
    sync/box.cpp
    sync/bucket_pull.cpp
    sync/catalog.cpp
    sync/chunk.cpp
    sync/chunk_memory.cpp
    sync/pull_target.cpp
    sync/device_seed.cpp
    sync/digest.cpp
    sync/download.cpp
    sync/encodings.cpp
    sync/live_pull.cpp
    sync/live_version.cpp
    sync/model_sync.cpp
    sync/overlap.cpp
    sync/own_copy.cpp
    sync/parallel.cpp
    sync/parcel.cpp
    sync/plan.cpp
    sync/publisher.cpp
    sync/pull_server.cpp
    sync/relay.cpp
    sync/replica.cpp
    sync/round.cpp
    sync/snapshot.cpp
    sync/snapshot_builder.cpp
    sync/source.cpp
    sync/sparse_delta.cpp
    sync/swarm.cpp
    sync/uploader.cpp
    sync/weights.cpp
    sync/window.cpp
  LINKS tensorcall_agents PkgConfig::tensorcall_zstd)
# Otherwise loops with a square root or a comparison are not vectorised. No result depends on them, and no OpenMP
# runtime is linked.
target_compile_options(tensorcall_training_objects PRIVATE -fno-math-errno -fno-trapping-math -fopenmp-simd)
# GCC would fuse a product and a sum wherever the processor can, so that Arm and x86 differed in the last bits.
target_compile_options(tensorcall_training_objects PRIVATE -ffp-contract=off)
