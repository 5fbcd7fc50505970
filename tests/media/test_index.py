"""The three ways to a packet table agree, and each is used where it should be."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paimon_video.errors import DecodeError
from paimon_video.media import index, mp4
from paimon_video.media.source import ByteSource
from paimon_video.media.survey import survey
from tests.support import clips, tables


def source_of(data, reads=None):
    def read_at(offset, length):
        if reads is not None:
            reads.append((offset, length))
        return data[offset : offset + length]

    return ByteSource(len(data), read_at)


@pytest.mark.parametrize("path", clips.made(), ids=lambda path: path.name)
def test_cheap_tables_equal_the_general_pass(path):
    source = source_of(path.read_bytes())
    built, truth = index.build_table(source), survey(source)
    assert built.frame_packets.tolist() == truth.frame_packets.tolist()
    assert built.packets.positions.tolist() == truth.packets.positions.tolist()
    assert built.packets.orientation == truth.packets.orientation
    assert not truth.unreadable


@pytest.mark.parametrize("name", ["moov_at_end.mp4", "moov_at_start.mp4", "av1_gop2.mp4"])
def test_plain_mp4_is_indexed_from_its_header(name):
    path, reads = clips.clip(name), []
    index.build_table(source_of(path.read_bytes()))  # The first of a kind is also probed.
    index.build_table(source_of(path.read_bytes(), reads))
    for position, size, _ in tables.packet_ranges(path)[2:-8]:
        assert not any(at < position + size and position < at + length for at, length in reads)


@pytest.mark.parametrize("name", ["h264.mkv", "fragmented.mp4", "vp9_altref.webm"])
def test_regular_files_are_not_decoded_whole(name):
    assert not index.build_table(source_of(clips.clip(name).read_bytes())).surveyed


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    (tmp_path / "a.mp4").write_bytes(clips.clip("bt709.mp4").read_bytes())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DecodeError, match="not a video"):
        index.build_table(source_of(b"ffconcat version 1.0\nfile a.mp4\n"))


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 1500), st.sampled_from([0, 1, 127, 255])), max_size=4))
def test_damaged_header_gives_a_table_or_none(edits):
    data = io.BytesIO(clips.clip("moov_at_start.mp4").read_bytes())
    for at, value in edits:
        data.getbuffer()[at] = value
    header = mp4.read_header(source_of(data.getvalue()))
    if header is not None:
        assert len(header.pts) == len(header.packets.sizes) == len(header.packets.positions)
        assert np.all(header.keys < len(header.pts))
