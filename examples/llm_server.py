"""A small language model streams its answers to clients outside the group, and stops when a client does.

Start it with: python examples/llm_server.py     (it needs transformers 5.27 or later)
Ask it with:   python examples/llm_client.py "Why is the sky blue?"
"""

import argparse
import contextlib
import signal
from collections.abc import Iterator

import torch
from tokenizers.decoders import DecodeStream
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import tensorcall as tc

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub's name or a folder")
name = parser.parse_args().model

tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
agent = tc.ProcessGroupAgent(name="llm", rank=0, world_size=1)


@agent.serve
def generate(prompt: str, most_tokens: int = 500) -> Iterator[str]:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    tokens, cache = tokenizer.encode(prompt, return_tensors="pt"), DynamicCache()
    decoder = DecodeStream(skip_special_tokens=True)
    count = 0
    try:
        while count < most_tokens:
            tokens = model(tokens, cache=cache).logits[:, -1:].argmax(dim=-1)
            if int(tokens) == tokenizer.eos_token_id:
                break
            count += 1
            # A token may end in the middle of a character, and its text then comes with the next one's.
            yield decoder.step(tokenizer.backend_tokenizer, int(tokens)) or ""
    except GeneratorExit:
        print(f"the client stopped, and so did the model, after {count} tokens", flush=True)
        raise


with contextlib.suppress(KeyboardInterrupt), agent:
    print(f"serving {name} until Ctrl-C", flush=True)
    signal.pause()
