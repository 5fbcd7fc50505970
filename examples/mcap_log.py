"""Import MCAP logs, one episode each. Every topic has its own rate, so they are aligned by time.

Usage: python examples/mcap_log.py TABLE "the task's text" LOG.mcap ...

The messages here are JSON. For ROS 2, give the reader mcap-ros2-support's decoder.
"""

import base64
import json
import sys

import numpy as np
from mcap.reader import make_reader

import paimon_video as pv

CAMERA, STATE, ACTION = "/camera/compressed", "/joint_states", "/joint_commands"
FPS = 10


def read_topic(reader, topic):
    messages = [message for _, _, message in reader.iter_messages([topic])]
    return np.array([message.log_time for message in messages]), [m.data for m in messages]


def episode(path, task):
    with open(path, "rb") as file:
        reader = make_reader(file)
        topics = {topic: read_topic(reader, topic) for topic in (CAMERA, STATE, ACTION)}
    # A row for each tick at which every topic is running.
    start = max(times[0] for times, _ in topics.values())
    end = min(times[-1] for times, _ in topics.values())
    ticks = start + np.arange((end - start) * FPS // 10**9 + 1) * 10**9 // FPS

    def latest(topic):
        """Yield the last message before each tick. A later one would show the policy the future."""
        times, messages = topics[topic]
        return (json.loads(messages[n]) for n in times.searchsorted(ticks, "right") - 1)

    rows = {
        name: np.float32([message["position"] for message in latest(topic)])
        for name, topic in (("observation.state", STATE), ("action", ACTION))
    }
    images = (base64.b64decode(message["data"]) for message in latest(CAMERA))
    return pv.Episode({"observation.images.top": images}, rows, task=task, id=path)


location, task, *logs = sys.argv[1:]
table = pv.import_videos((episode(path, task) for path in logs), location, fps=FPS)
print(f"{table.name} has {len(pv.episodes(table))} episodes.")
