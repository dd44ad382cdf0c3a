"""Join the other ranks several times in one process, while they take turns at being late."""

import os
import time

from rlhf.distributed.world import World

if __name__ == "__main__":
    for run in range(3):
        if int(os.environ["RANK"]) == run % 2:
            time.sleep(0.5)
        world = World("cpu", timeout_seconds=20)
        world.open_side_channel()
        assert world.gather(world.rank) == [0, 1]
        world.close()
    print("joined three times")
