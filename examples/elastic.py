"""A learner hands episodes to whichever actors are present. Start, stop and kill actors as you like.

Start the learner with: RANK=0 python examples/elastic.py
And each actor with:    python examples/elastic.py
"""

import queue
import threading
import time

import tensorcall as tc

agent = tc.ProcessGroupAgent(elastic=True)
actors: queue.Queue[str] = queue.Queue()
learner_left = threading.Event()


@agent.serve
def play(episode: int) -> int:
    time.sleep(0.1)
    return episode * episode


@agent.watch_members
def on_change(change: tc.MemberChange) -> None:
    if change.member.rank == 0:
        if change.kind == "left":
            learner_left.set()
    elif agent.rank == 0:
        print(change.member.name, change.kind)
        if change.kind == "joined":
            actors.put(change.member.name)


def reward_of(episode: int) -> int:
    while True:
        actor = actors.get()
        try:
            reward: int = agent.call(actor, "play", episode)
        except tc.PeerLostError:  # Playing twice does no harm, so `may_have_run` does not matter.
            continue
        actors.put(actor)
        return reward


with agent:
    if agent.rank == 0:
        print("total reward:", sum(map(reward_of, range(20))))
    else:
        learner_left.wait()
