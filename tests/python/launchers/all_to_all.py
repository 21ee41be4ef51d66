"""The one script that every launcher runs: each rank calls each, and reports how to the job's directory."""

import json
import sys
from pathlib import Path

import numpy as np

import tensorcall as tc


def main(job, **options):
    agent = tc.ProcessGroupAgent(**options)

    @agent.serve
    def shift(x):
        return str(job), x + agent.rank

    job.mkdir(exist_ok=True)
    (job / f"{agent.rank}.joining").touch()
    x = np.arange(1 << 18, dtype=np.float32)
    with agent:
        peers = range(agent.world_size)
        for peer in peers:
            peers_job, shifted = agent.call(peer, "shift", x)
            assert peers_job == str(job)
            assert np.array_equal(shifted, x + peer)
        transports = [agent.stats(peer).transport for peer in peers]
    (job / f"{agent.rank}.json").write_text(json.dumps(transports))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
