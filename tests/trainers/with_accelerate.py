import json
import sys
from pathlib import Path

from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

import paimon_video as pv

location, folder = sys.argv[1], Path(sys.argv[2])
accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration())
dataset = pv.ContiguousWindowDataset(location, columns="video", output="tensors")


def sampled(**arguments):
    sampler = pv.WindowSampler(dataset, 4, shuffle=True, **arguments)
    return accelerator.prepare(DataLoader(dataset, batch_sampler=sampler))


def epochs(loader):
    found = []
    for _ in range(2):
        batches = [
            (22 * batch["episode_index"] + batch["frame_index"]).tolist() for batch in loader
        ]
        assert len(batches) == len(loader)
        found.append([key for batch in batches for key in batch])
    return found


seen = {
    "sampler": epochs(sampled()),
    "loader": epochs(accelerator.prepare(pv.WindowLoader(dataset, 4, shuffle=True))),
}
accelerator.dataloader_config.dispatch_batches = True
seen["dispatched"] = epochs(sampled())
accelerator.dataloader_config.dispatch_batches = False
try:
    epochs(sampled(rank=accelerator.process_index, world_size=2))
except pv.PaimonVideoError as error:
    seen["error"] = str(error)
(folder / f"{accelerator.process_index}.json").write_text(json.dumps(seen))
accelerator.end_training()
