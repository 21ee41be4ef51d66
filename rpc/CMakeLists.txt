tensorcall_layer(rpc
  SOURCES
    call.cpp
    channel.cpp
    engine.cpp
    failure.cpp
    gifts.cpp
    link.cpp
    link_calling.cpp
    link_serving.cpp
    pending.cpp
    poller.cpp
    registry.cpp
    request.cpp
    scheduler.cpp
    spinner.cpp
  LINKS tensorcall_serde tensorcall_transport)
