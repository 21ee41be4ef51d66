"""Takes a number of members, and keywords in JSON. It sends each member a text, and prints its rank."""

import json
import sys
import time

import tensorcall as tc

TEXT = "the weights of the unreleased model"

if __name__ == "__main__":
    size, keywords = int(sys.argv[1]), json.loads(sys.argv[2]) if sys.argv[2:] else {}
    agent, heard = tc.ProcessGroupAgent(**keywords), []
    agent.serve(heard.append, name="tell")
    with agent:
        # One that has heard from all may leave, so each member is told as soon as it is known.
        told, deadline = set(), time.monotonic() + 100
        while len(told) < size or len(heard) < size:
            for rank in {member.rank for member in agent.members()} - told:
                agent.call(rank, "tell", TEXT)
                told.add(rank)
            assert time.monotonic() < deadline, f"rank {agent.rank} has met only {told}"
            time.sleep(0.01)
    # In one write, since ranks may share the stream.
    sys.stdout.write(f"rank {agent.rank} of {len(told)}\n")
