"""Tables for tests, written by pypaimon alone unless a test is about our import."""

import av
import pyarrow as pa
from pypaimon import multimodal
from pypaimon.table.row.blob import VideoFrameDescriptor

import paimon_video as pv

KEYS = [("episode_index", pa.int64()), ("frame_index", pa.int64())]


def create(folder, fields, options=None, name="t", **arguments):
    connection = multimodal.connect(options={"warehouse": str(folder)})
    return connection.create_table(name, schema=pa.schema(fields), options=options, **arguments)


def video_table(folder, cameras=("video",), fields=(), options=None):
    videos = [(name, pa.large_binary()) for name in cameras]
    options = {"video-frame-field": ",".join(cameras), **(options or {})}
    return create(folder, [*KEYS, *fields, *videos], options)


def keys(episode, count):
    return {"episode_index": [episode] * count, "frame_index": list(range(count))}


def added_by_pypaimon(folder, *videos):
    """Return a table with an episode for each (path, number of rows)."""
    table = video_table(folder)
    return table.add_videos([(str(path), keys(n, rows)) for n, (path, rows) in enumerate(videos)])


def cells(path, frames):
    size = path.stat().st_size
    return [
        None if n is None else VideoFrameDescriptor(str(path), 0, size, n, -1, 0).serialize()
        for n in frames
    ]


def imported(folder, *videos):
    return pv.import_videos(videos, folder / "default.db/t", progress=False)


def single_frames(table, backend="pyav", **arguments):
    arguments.setdefault("decode", pv.Decode(backend=backend))
    return pv.ContiguousWindowDataset(table, columns=["video"], **arguments)


def packet_ranges(path):
    """Return (position, size, pts) of each packet, in decode order."""
    with av.open(str(path)) as container:
        return [(p.pos, p.size, p.pts) for p in container.demux(video=0) if p.size]


def repeated(folder, path, episodes, frames):
    """Return a table of `episodes` separate copies of a video."""
    copies = [folder / f"{number}{path.suffix}" for number in range(episodes)]
    for copy in copies:
        copy.write_bytes(path.read_bytes())
    rows = {"step": range(frames)}
    return imported(folder, *(pv.Episode({"video": copy}, rows, 0) for copy in copies))


def keys_in(batches):
    return [
        key
        for batch in batches
        for key in zip(batch["episode_index"].tolist(), batch["frame_index"].tolist(), strict=True)
    ]
