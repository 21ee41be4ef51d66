"""Is its own name server, never answers, and presses Ctrl-C once join has asked it."""

import os
import signal
import socket
import threading

import tensorcall as tc

server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))


def interrupt_when_asked():
    server.recv(512)
    os.kill(os.getpid(), signal.SIGINT)


signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=interrupt_when_asked, daemon=True).start()
try:
    tc.ProcessGroupAgent(rank=1, world_size=2, master_addr="nowhere.test").join()
except KeyboardInterrupt:
    print("interrupted")
