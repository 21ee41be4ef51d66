"""A program for PyTorch's RPC. It takes its rank, the world size, an init method and whether Gloo follows."""

import sys

import torch.distributed
from meet import TEXT

from tensorcall.torch import rpc

rank, size, url = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
options = rpc.TensorPipeRpcBackendOptions(init_method=url)
rpc.init_rpc(f"worker{rank}", rank=rank, world_size=size, rpc_backend_options=options)
if sys.argv[4:]:
    torch.distributed.init_process_group("gloo", init_method=url, rank=rank, world_size=size)
for peer in range(size):
    assert rpc.rpc_sync(peer, str.upper, (TEXT,)) == TEXT.upper()
rpc.shutdown()
