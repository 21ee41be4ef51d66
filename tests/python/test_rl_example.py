"""The example of RL post-training outlives a killed generator, with a tiny model that has random weights."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support import WAIT_LIMIT, environment, meeting

transformers = pytest.importorskip("transformers", reason="transformers is not installed")
tokenizers = pytest.importorskip("tokenizers", reason="it comes with transformers")

EXAMPLE = Path(__file__).parents[2] / "examples/rl_post_training.py"
UPDATE = r"generator (\d) has version (\d): fetched (\S+) MB \((\S+) from the trainer\), paused \d+ ms"


def save_tiny_model(folder):
    """Returns the megabytes of its bfloat16, which are enough to be relayed. Its embedding is tied."""
    words = ["<end>", "I", "think", "this", "film", "is", "really", "good", "great", *"abcdefghijkl"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(
        folder
    )
    # The many positions add bytes, and no work.
    config = transformers.GPT2Config(
        vocab_size=len(words),
        n_positions=40_000,
        n_embd=64,
        n_layer=1,
        n_head=1,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(folder)
    return 2 * model.num_parameters() / 1e6


def output_of_example(*arguments):
    variables = {name: value for name, value in environment(meeting(), 0, 1).items() if name != "WORLD_SIZE"}
    command = [sys.executable, EXAMPLE, *arguments]
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            output, _ = process.communicate(timeout=2 * WAIT_LIMIT)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output
    return output


def test_a_killed_generator_catches_up_and_both_end_with_the_trainers_bits(tmp_path):
    size = save_tiny_model(tmp_path)
    output = output_of_example(f"--model={tmp_path}", "--steps=4", "--watch=0.1")

    steps = re.findall(r"^step (\d): reward (\S+), (\S+)% of weights changed", output, re.MULTILINE)
    assert [step for step, _, _ in steps] == list("1234"), output
    assert 0 < float(steps[0][1]) < 1
    assert all(0 < float(changed) < 5 for _, _, changed in steps), output

    before, after = output.split("generator 2 is lost")
    assert re.findall(r"^step (\d)", after, re.MULTILINE) == ["3", "4"]
    assert len(set(re.findall(r"generator 2 has started as process (\d+)", output))) == 2, output

    def updates(rank, text):
        return [[*map(float, rest)] for each, *rest in re.findall(UPDATE, text) if int(each) == rank]

    versions, fetched, _ = zip(*updates(1, output), strict=True)
    assert versions == (1, 2, 3, 4, 5)
    assert fetched[0] == pytest.approx(size, abs=0.1)
    assert max(fetched[1:]) < size / 10
    assert [version for version, _, _ in updates(2, before)] == [1, 2]
    assert updates(2, after)[0][1] == pytest.approx(size, abs=0.1)

    assert re.search(r"^checksums: trainer (\w{16}), generators \1 \1$", output, re.MULTILINE), output
