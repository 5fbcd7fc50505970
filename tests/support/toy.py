"""Toy LeRobot datasets, in which each picture has a shade of its own that its row names."""

import json

import av
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import paimon_video as pv

CAMERA, FPS, TASKS = "observation.images.top", 10, ("open", "shut", "wipe")
PREFIX = f"videos/{CAMERA}/"


def picture(number):
    """The left half counts sixteens and the right half ones, in steps that survive encoding."""
    return (
        np.repeat(np.array(divmod(number, 16), np.uint8) * 16 + 8, 16)[None, :, None]
        .repeat(16, 0)
        .repeat(3, 2)
    )


def number_of(frame):
    frame = np.asarray(frame, float) * (255 if str(frame.dtype).endswith("float32") else 1)
    return int(frame[1, 8, 4] // 16 * 16 + frame[1, 8, 27] // 16)


def write_video(path, numbers, fps=FPS, gop=3):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(
            "libx264", fps, {"crf": "5", "g": str(gop)}, width=32, height=16
        )
        for number in numbers:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number), "rgb24")))
        container.mux(stream.encode())
    return path


class Toy:
    """Edit `rows` (a DataFrame an episode), `listed`, `tasks` and `info`, then `save`."""

    def __init__(self, version, lengths=(6, 7, 8), tasks=TASKS):
        self.is_v3, self.tasks, self.rows, self.listed, self.shown = (
            version == 3,
            list(tasks),
            [],
            [],
            [],
        )
        for episode, length in enumerate(lengths):
            first, steps = sum(lengths[:episode]), np.arange(length)
            self.shown.append(first + steps)
            columns = {
                "shade": first + steps,
                "timestamp": np.float32(steps / FPS),
                "frame_index": steps,
            }
            numbers = {"episode_index": episode, "index": first + steps, "task_index": episode % 3}
            self.rows.append(pd.DataFrame(columns | numbers))
            self.listed.append(
                {"episode_index": episode, "tasks": [tasks[episode % 3]], "length": length}
            )
            if self.is_v3:
                places = {
                    p + k: 0 for p in ("data/", PREFIX) for k in ("chunk_index", "file_index")
                }
                self.listed[-1] |= places | {
                    "dataset_from_index": first,
                    "dataset_to_index": first + length,
                    f"{PREFIX}from_timestamp": first / FPS,
                    f"{PREFIX}to_timestamp": (first + length) / FPS,
                }
        features = {
            n: {"dtype": str(kind), "shape": [1], "names": None}
            for n, kind in self.rows[0].dtypes.items()
        }
        features[CAMERA] = {
            "dtype": "video",
            "shape": [16, 32, 3],
            "names": ["height", "width", "channels"],
        }
        file = "chunk-{chunk_index:03d}/file-{file_index:03d}" if self.is_v3 else "{episode_index}"
        self.info = {
            "codebase_version": "v3.0" if self.is_v3 else "v2.1",
            "fps": FPS,
            "features": features,
            "total_episodes": len(lengths),
            "total_frames": sum(lengths),
            "total_tasks": len(tasks),
            "data_path": f"data/{file}.parquet",
            "video_path": f"videos/{{video_key}}/{file}.mp4",
        }

    def keep(self, episode, steps):
        """Keep only these rows, with their timestamps, as a script that trims would."""
        rows = self.rows[episode] = self.rows[episode].iloc[list(steps)].copy()
        rows["frame_index"] = np.arange(len(rows))
        self.listed[episode]["length"] = len(rows)
        self.info["total_frames"] = sum(map(len, self.rows))

    def add(self, name, values, **feature):
        self.info["features"][name] = {"dtype": "int64", "shape": [1], **feature}
        for rows, value in zip(self.rows, values, strict=True):
            rows[name] = [value] * len(rows)

    def save(self, root):
        (root / "meta").mkdir(parents=True)
        (root / "meta/info.json").write_text(json.dumps(self.info))
        if self.is_v3:
            write_video(root / PREFIX / "chunk-000/file-000.mp4", np.concatenate(self.shown))
            save(root / "data/chunk-000/file-000.parquet", pd.concat(self.rows))
            save(root / "meta/episodes/chunk-000/file-000.parquet", pd.DataFrame(self.listed))
            numbers = {"task_index": range(len(self.tasks))}
            pd.DataFrame(numbers, pd.Index(self.tasks, name="task")).to_parquet(
                root / "meta/tasks.parquet"
            )
            return root
        for listed, rows, shown in zip(self.listed, self.rows, self.shown, strict=True):
            write_video(root / PREFIX / f"{listed['episode_index']}.mp4", shown)
            save(root / f"data/{listed['episode_index']}.parquet", rows)
        tasks = [{"task_index": n, "task": text} for n, text in enumerate(self.tasks)]
        for name, lines in (("episodes", self.listed), ("tasks", tasks)):
            (root / f"meta/{name}.jsonl").write_text("".join(f"{json.dumps(n)}\n" for n in lines))
        return root


def save(path, frame):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pandas(frame, preserve_index=False), path)


def shades(source):
    """Return each row's shade, once it is certain that its picture has that shade."""
    samples = pv.ContiguousWindowDataset(source, columns=[CAMERA, "shade"])[:]
    named = [sample["shade"][0] for sample in samples]
    assert [number_of(sample[CAMERA][0]) for sample in samples] == named
    return named
