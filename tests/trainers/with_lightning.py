import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import paimon_video as pv

location, folder = sys.argv[1], Path(sys.argv[2])
dataset = pv.ContiguousWindowDataset(location, columns="video")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch):
        self.seen.append((22 * batch["episode_index"] + batch["frame_index"]).tolist())
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(callbacks, checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=bool(callbacks),
        callbacks=callbacks,
    )
    trainer.fit(model := Model(), pv.WindowLoader(dataset, 8, shuffle=True), ckpt_path=checkpoint)
    return model.seen


each_step = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
each_epoch = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, every_n_epochs=1)
seen = {"whole": fit([each_step, each_epoch])}
for name in ("step=3", "step=7", "step=14", "epoch=0"):
    seen[name] = fit([], folder / f"{name}.ckpt")
(folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(seen))
