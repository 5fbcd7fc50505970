"""Write a small dataset with the installed LeRobot: `python make_lerobot.py FOLDER`.

lerobot_v21 came from LeRobot 0.3.3, and lerobot_v30 and lerobot_v30_all from 0.7.1.
"""

import sys
from importlib import metadata
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

IS_V2 = metadata.version("lerobot").startswith("0.3")
AXES = ["height", "width", "channels"]
EPISODES = [(11, "pick"), (7, "place the café's cup"), (9, "pick")]
FEATURES = {
    "observation.state": {"dtype": "float32", "shape": (3,), "names": ["x", "y", "z"]},
    "action": {"dtype": "float32", "shape": (3,), "names": ["x", "y", "z"]},
    "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    "observation.images.top": {"dtype": "video", "shape": (64, 96, 3), "names": AXES},
    "observation.images.wrist": {"dtype": "video", "shape": (64, 96, 3), "names": AXES},
}


def depth(dtype, height, width):
    shape = (height, width, 1)
    return {"dtype": dtype, "shape": shape, "names": AXES, "info": {"is_depth_map": True}}


OTHER_KINDS = {
    "observation.images.still": {"dtype": "image", "shape": (8, 12, 3), "names": AXES},
    "observation.images.depth": depth("video", 64, 64),
    "observation.images.depth_mm": depth("image", 8, 12),
    "observation.images.depth_m": depth("image", 8, 12),
    "grid": {"dtype": "float64", "shape": (2, 3), "names": None},
    "buttons": {"dtype": "uint8", "shape": (2,), "names": None},
    "note": {"dtype": "string", "shape": (1,), "names": None},
}


def value(name, feature, step, random):
    shape = feature["shape"]
    if feature["dtype"] == "string":
        return f"step {step}"
    if len(shape) < 3:
        return (random.random(shape) * 200).astype(feature["dtype"]) * (step % 5 > 0)
    rows, columns, channels = np.indices(shape)
    wave = (rows // 16 * 40 + columns // 16 * 25 + channels * 70 + step * 9 + len(name) * 31) % 256
    if name.endswith("depth_m"):
        return (wave / 64 + 0.2).astype(np.float32)
    return (wave * 20 + 300).astype(np.uint16) if shape[2] == 1 else wave.astype(np.uint8)


def add_language(root):
    """As LeRobot's annotation step does: its recorder does not take these columns."""
    import json

    import pyarrow as pa
    import pyarrow.parquet as pq
    from lerobot.datasets import language

    path = root / "data/chunk-000/file-000.parquet"
    table = pq.read_table(path).replace_schema_metadata()
    said = {"role": "user", "content": "go", "style": "subtask", "camera": None, "tool_calls": None}
    call = json.dumps({"type": "function", "function": {"name": "say", "arguments": {"n": 1}}})
    steps = table["frame_index"].to_pylist()
    columns = {
        "language_persistent": [[said | {"timestamp": 0.1}] for _ in steps],
        "language_events": [[said | {"tool_calls": [call]}] * (step % 3) for step in steps],
    }
    types = language.language_persistent_arrow_type(), language.language_events_arrow_type()
    for (name, rows), kind in zip(columns.items(), types, strict=True):
        plain = [
            f.with_type(pa.list_(pa.string())) if f.name == "tool_calls" else f
            for f in kind.value_type
        ]
        table = table.append_column(name, pa.array(rows, pa.list_(pa.struct(plain))).cast(kind))
    pq.write_table(table, path)
    info = json.loads((root / "meta/info.json").read_text())
    info["features"] |= language.language_feature_info()
    (root / "meta/info.json").write_text(json.dumps(info, indent=4))


def main(root):
    has_all = root.name.endswith("_all")
    features = FEATURES | (OTHER_KINDS if has_all else {})
    dataset = LeRobotDataset.create("made/up", 30, features=features, root=root, robot_type="toy")
    random, step = np.random.default_rng(len(root.name) + IS_V2), 100 * IS_V2
    for length, task in EPISODES[::-1] if IS_V2 else EPISODES:
        for _ in range(length):
            step += 1
            frame = {name: value(name, f, step, random) for name, f in features.items()}
            if IS_V2:
                dataset.add_frame(frame, task.replace("pick", "push"))
            else:
                dataset.add_frame(frame | {"task": task})
        dataset.save_episode()
    if not IS_V2:
        dataset.finalize()
    if has_all:
        add_language(root)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
