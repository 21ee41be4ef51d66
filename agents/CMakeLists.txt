tensorcall_layer(agents
  SOURCES
    agent.cpp
    authenticator.cpp
    coordinator.cpp
    environment.cpp
    follower.cpp
    group.cpp
    handshake.cpp
    mailbox.cpp
    membership.cpp
    peers.cpp
    rendezvous.cpp
    settings.cpp
    token.cpp
  LINKS tensorcall_rpc OpenSSL::Crypto)
