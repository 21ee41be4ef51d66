"""A small language model learns to praise a film, from the samples of two generators.

The trainer keeps float32 weights and publishes them as bfloat16. A generator fetches each version while it
samples from the last, and pauses only to apply it. One is killed, comes back, and catches up from the other.

Run it with: python examples/rl_post_training.py     (it needs transformers 5.27 or later)
"""

import argparse
import hashlib
import multiprocessing
import os
import queue
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import tensorcall as tc
from tensorcall.training import ModelSync

TRAINER, GENERATORS = 0, (1, 2)
PRAISE = "amazing|beautiful|best|brilliant|excellent|good|great|love|masterpiece|success|wonderful"
PROMPT, SAMPLES, TOKENS = "I think this film is really", 8, 6

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub's name or a folder")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--lr", type=float, default=5e-5, help="Adam's learning rate")
parser.add_argument("--watch", type=float, default=10, help="seconds between looks for a dead generator")
options = parser.parse_args()

torch.set_num_threads(1)
logging.disable_progress_bar()
tokenizer = AutoTokenizer.from_pretrained(options.model)
prompt = tokenizer.encode(PROMPT, return_tensors="pt")


def reward_of(text: str) -> float:
    return float(bool(re.search(rf"\b({PRAISE})", text)))


def in_bfloat16(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Casts one tensor at a time. Unlike `state_dict`, `named_parameters` lists tied weights once."""
    return ((name, weight.detach().bfloat16()) for name, weight in model.named_parameters())


def checksum_of(weights: Iterable[tuple[str, Tensor]]) -> str:
    digest = hashlib.sha256()
    for _, weight in weights:
        digest.update(weight.detach().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def serve(rank: int) -> None:
    agent = tc.ProcessGroupAgent(elastic=True, rank=rank)
    sync = ModelSync(agent)

    @agent.serve_class(concurrent=True)
    class Generator:
        def __init__(self) -> None:
            torch.manual_seed(rank)
            self.model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
            self.in_use = threading.Lock()

        def generate(self) -> Any:
            how = {"do_sample": True, "top_k": 0, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
            prompts = prompt.repeat(SAMPLES, 1)
            with self.in_use:
                return self.model.generate(prompts, attention_mask=torch.ones_like(prompts), **how)

        def update(self) -> str:
            before = agent.stats(TRAINER).received.wire_bytes
            fetched = sync.prefetch(self.model)
            direct = agent.stats(TRAINER).received.wire_bytes - before
            with self.in_use:
                start = time.perf_counter()
                version = fetched.apply()
                pause = time.perf_counter() - start
            return (
                f"  generator {rank} has version {version}: fetched {fetched.bytes / 1e6:.1f} MB "
                f"({direct / 1e6:.1f} from the trainer), paused {1e3 * pause:.0f} ms"
            )

        def checksum(self) -> str:
            return checksum_of(self.model.named_parameters())

        def pid(self) -> int:
            return os.getpid()

    with agent:
        signal.pause()


def learn(model: Any, optimizer: torch.optim.Optimizer, samples: Tensor, rewards: Tensor) -> float:
    """One step of REINFORCE. Returns the share of the bfloat16 elements that it has changed."""
    logits = model(samples[:, :-1], logits_to_keep=TOKENS).logits
    chosen = logits.log_softmax(dim=-1).gather(-1, samples[:, -TOKENS:, None]).mean(dim=(1, 2))
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    optimizer.zero_grad()
    (-advantages * chosen).mean().backward()
    before = dict(in_bfloat16(model))
    optimizer.step()
    changed = sum(int((weight != before[name]).count_nonzero()) for name, weight in in_bfloat16(model))
    return changed / sum(weight.numel() for weight in before.values())


def train() -> None:
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=options.lr, fused=True)
    agent = tc.ProcessGroupAgent(elastic=True, rank=TRAINER)
    sync = ModelSync(agent)
    generators: dict[int, Any] = {}
    newcomers: queue.Queue[tuple[int, Any]] = queue.Queue()

    @agent.watch_members
    def on_change(change: tc.MemberChange) -> None:
        if change.kind == "joined" and change.member.rank != TRAINER:
            generator = agent.create(change.member.rank, "Generator")
            pid = generator.pid()  # It answers once it has built its model. Training does not wait for that.
            print(f"  generator {change.member.rank} has started as process {pid}")
            newcomers.put((change.member.rank, generator))

    def start(method: str) -> dict[int, tc.Future[Any]]:
        return dict(zip(generators, agent.call_all(generators.values(), method), strict=True))

    def results(calls: dict[int, tc.Future[Any]]) -> Iterator[Any]:
        for rank, call in calls.items():
            try:
                yield call.result()
            except tc.PeerLostError:
                if generators.pop(rank, None) is not None:
                    print(f"  generator {rank} is lost, and training goes on")

    def admit_newcomers(wait: bool) -> None:
        while not newcomers.empty() or (wait and len(generators) < len(GENERATORS)):
            rank, generator = newcomers.get(timeout=120)
            print(generator.update())
            generators[rank] = generator

    with agent:
        sync.publish(in_bfloat16(model))
        admit_newcomers(wait=True)
        samples = torch.cat([*results(start("generate"))])
        for step in range(1, options.steps + 1):
            texts = tokenizer.batch_decode(samples)
            rewards = torch.tensor([reward_of(text) for text in texts])
            changed = learn(model, optimizer, samples, rewards)
            print(f"step {step}: reward {rewards.mean():.2f}, {changed:.2%} of weights changed, {texts[0]!r}")

            sync.publish(in_bfloat16(model))
            sampling = start("generate")
            if step == options.steps // 2:
                print(f"  generator {GENERATORS[-1]} gets SIGKILL")
                os.kill(generators[GENERATORS[-1]].pid(), signal.SIGKILL)
            print(*results(start("update")), sep="\n")
            samples = torch.cat([*results(sampling)])
            admit_newcomers(wait=step == options.steps)
        print("checksums: trainer", checksum_of(in_bfloat16(model)), end=", ")
        print("generators", *results(start("checksum")))


def launch(target: Callable[..., None], *arguments: int) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def supervise() -> None:
    """Does a cluster's job: it starts the processes, and starts a generator again if that has died."""
    trainer = launch(train)
    processes: dict[int, BaseProcess] = {}
    while trainer.is_alive():
        for rank in GENERATORS:
            if rank not in processes or not processes[rank].is_alive():
                processes[rank] = launch(serve, rank)
        trainer.join(options.watch)
    sys.exit(trainer.exitcode)


if __name__ == "__main__":
    supervise()
