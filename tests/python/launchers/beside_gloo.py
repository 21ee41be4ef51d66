"""Runs all_to_all inside a torch.distributed job: by address, and then twice through the job's own store."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from all_to_all import main

dist.init_process_group("gloo")
store = dist.distributed_c10d._get_default_store()
main(Path(sys.argv[1]))
for job in sys.argv[2:]:
    main(Path(job), store=store, master_addr="unused.invalid")
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == dist.get_world_size()
dist.destroy_process_group()
