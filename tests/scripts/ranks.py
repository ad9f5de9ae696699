"""Under torchrun: ranks with different names, in different orders."""

import json
import sys
import time
from pathlib import Path

import torch.distributed as dist

import torchpace as tp

folder = Path(sys.argv[1])
tp.add_sink(tp.JsonSink(folder / "default.jsonl"), every=3)
tp.add_sink(tp.JsonSink(folder / "all.jsonl"), every=3, all_ranks=True)
dist.init_process_group("gloo")
rank = dist.get_rank()

# No reference to the group is kept: its threads must end with it, or they can abort the exit.
before = dist.group.WORLD._get_sequence_number_for_group()
for _ in range(4):
    for name in ["a", "b"][:: -1 if rank % 2 else 1]:
        with tp.gpu_timer(name):
            time.sleep(0.05 if (name, rank) == ("a", 1) else 0.001)
        tp.meter(name).update(rank + (100 if name == "b" else 0), n=rank + 1)
    with tp.gpu_timer(f"only{rank}"):
        tp.meter(f"only{rank}").update(rank)
    tp.step(samples=10)
own = tp.report()
unasked = dist.group.WORLD._get_sequence_number_for_group() - before

merged = tp.report(all_ranks=True)
outcome = {"own": own.to_dict(), "own_text": str(own), "unasked": unasked}
outcome |= {"merged": merged.to_dict(), "merged_text": str(merged)}
(folder / f"{rank}.json").write_text(json.dumps(outcome))
dist.destroy_process_group()
