import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import paimon_video as pv
from tests.support import robots
from tests.support.programs import blocks, prepared, run_page

TINY_ACT = """
--dataset.repo_id=made/up --policy.type=act --policy.device=cpu --policy.push_to_hub=false
--policy.pretrained_backbone_weights=null --policy.chunk_size=4 --policy.n_action_steps=4
--policy.dim_model=32 --policy.n_heads=2 --policy.dim_feedforward=32 --policy.n_encoder_layers=1
--policy.n_vae_encoder_layers=1 --steps=4 --batch_size=4 --log_freq=1 --seed=1 --num_workers=1
--save_checkpoint=false --trackio.enable=false
"""


def losses(output, *arguments):
    program = Path(sys.executable).with_name("lerobot-train")
    line = [program, *TINY_ACT.split(), f"--output_dir={output}", *arguments]
    result = subprocess.run(line, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return re.findall(r"loss:(\S+) grdn:(\S+)", result.stderr + result.stdout)


def test_stock_lerobot_train_gives_the_same_losses(tmp_path):
    table = robots.imported(tmp_path, robots.V30)
    pv.pin(table, "run")
    robots.imported(tmp_path, robots.V21)
    ours = losses(
        tmp_path / "ours",
        "--dataset.discover_packages_path=paimon_video.integrations.lerobot",
        f"--dataset.root=file://{tmp_path}/default.db/robot",
        "--dataset.revision=run",
        f'--dataset.storage_options={{"frame_cache": "{tmp_path}/c", "frame_cache_bytes": "1e9"}}',
    )
    assert len(ours) == 4 and list(tmp_path.rglob("*.frames"))
    assert ours == losses(tmp_path / "theirs", f"--dataset.root={robots.V30}")


def test_the_curation_guide_ends_in_a_checkpoint_with_the_right_statistics(cli, tmp_path):
    page = "docs/guides/curation.md"
    prepared()
    run_page(page, {}, cli)
    ((_, command),) = blocks(page, "sh")
    _, *arguments = shlex.split(command.replace("\\\n", "").replace("$PWD", str(tmp_path)))
    found = losses(tmp_path / "run", *arguments, "--save_checkpoint=true", "--num_workers=0")
    path = next((tmp_path / "run").rglob("policy_preprocessor*normalizer*.safetensors"))
    kept = [row["action"] for row in robots.truth(robots.V30) if row["episode_index"] == 0]
    assert len(found) == 4
    assert load_file(path)["action.std"] == pytest.approx(np.std(kept, 0), rel=1e-5)
