"""Prints the answer of llm_server.py as it is generated. It is no member of the group, and needs no PyTorch.

Run it with: python examples/llm_client.py "Why is the sky blue?"
"""

import argparse
import contextlib
from itertools import islice

import tensorcall as tc

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("prompt")
parser.add_argument("--address", default="127.0.0.1:29500", help="the server's MASTER_ADDR:MASTER_PORT")
parser.add_argument("--stop-after", type=int, metavar="TOKENS", help="stops reading early, as Ctrl-C does")
arguments = parser.parse_args()

with contextlib.suppress(KeyboardInterrupt), tc.connect(arguments.address) as client:
    for text in islice(client.stream("llm", "generate", arguments.prompt), arguments.stop_after):
        print(text, end="", flush=True)
print()
