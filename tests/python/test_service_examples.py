"""The examples of services do what they say."""

import importlib.util
import os
import re
import select
import signal
import subprocess
import sys

import pytest
import torch
from commands import address_of
from support import SANITIZED, WAIT_LIMIT, environment, meeting
from test_examples import EXAMPLES, run_example

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_actors_learn_cartpole_from_a_batched_server(capfd):
    torch.manual_seed(0)
    # A few updates reach all the code that a sanitizer checks, but they are too few to be sure of learning.
    run_example("cartpole", 3, f"--updates={5 if SANITIZED else 25}")
    rows = re.findall(r"episode length (\d+), batch size (\S+)", capfd.readouterr().out)
    lengths, batch_sizes = ([*map(float, column)] for column in zip(*rows, strict=True))
    assert SANITIZED or max(lengths) > 3 * lengths[0], lengths
    assert max(batch_sizes) > 1


def downloaded_model():
    if not importlib.util.find_spec("transformers"):
        pytest.skip("transformers is not installed")
    hub = importlib.import_module("huggingface_hub")
    try:
        return hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    except Exception as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


def test_a_language_model_streams_to_a_client_and_stops_with_it():
    options = meeting()
    variables = environment(options, 0, 1) | {"OMP_NUM_THREADS": "1"}

    def ask(*arguments):
        command = [sys.executable, EXAMPLES / "llm_client.py", "--address", address_of(options), *arguments]
        token = {"TENSORCALL_TOKEN": options["token"]}
        return subprocess.check_output(command, env=os.environ | token, text=True, timeout=WAIT_LIMIT)

    command = [sys.executable, EXAMPLES / "llm_server.py", "--model", downloaded_model()]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline().startswith("serving")
            assert "Paris" in ask("What is the capital of France? Answer in one word.")
            assert 1 <= len(ask("Write a long story about a cat.", "--stop-after=3").split()) <= 3
            assert select.select([server.stdout], [], [], WAIT_LIMIT)[0]
            stopped = server.stdout.readline()
            assert re.fullmatch(r"the client stopped, and so did the model, after \d+ tokens\n", stopped)
            server.send_signal(signal.SIGINT)
            assert server.wait(WAIT_LIMIT) == 0
        finally:
            server.kill()
