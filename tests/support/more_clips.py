"""More ordinary codecs, containers and muxing habits, beside those of awkward.py."""

from dataclasses import replace
from fractions import Fraction

import av
import numpy as np

from tests.support import awkward
from tests.support.awkward import FULL, Clip, x264, x265

MPEG2 = Clip("mpeg2video", {"g": "12", "bf": "2"}, frames=40)
SHORT = Clip(frames=40)
FEW = Clip(options={}, frames=8)

ENCODED = {
    "mpeg2.mpg": replace(MPEG2, container="mpeg"),
    "mpeg2.ts": replace(MPEG2, container="mpegts"),
    "mpeg2.mp4": MPEG2,
    "mpeg1.mkv": replace(MPEG2, codec="mpeg1video", container="matroska"),
    "mpeg4_simple.mp4": Clip("mpeg4", {"g": "12"}, frames=30),
    "h264.flv": replace(SHORT, container="flv"),
    "h264.nut": replace(SHORT, container="nut"),
    "h264.h264": replace(SHORT, container="h264"),
    "h264_open_gop.ts": replace(awkward.H264_OPEN, container="mpegts"),
    "h264_open_gop.mkv": replace(awkward.H264_OPEN, container="matroska"),
    "h264_intra_refresh.mkv": Clip(options=awkward.INTRA_REFRESH, container="matroska"),
    "h264_interlaced.mp4": replace(SHORT, options=x264("interlaced=1")),
    "h264_slices.mp4": replace(SHORT, options=x264("slices=3:aud=1")),
    "h264_422_10bit.mov": replace(SHORT, container="mov", pix_fmt="yuv422p10le"),
    "h264_444.mp4": replace(SHORT, pix_fmt="yuv444p"),
    "h264_rgb.mp4": replace(SHORT, codec="libx264rgb", pix_fmt="rgb24"),
    "h264_negative_cts.mp4": replace(SHORT, muxer_options={"movflags": "negative_cts_offsets"}),
    "h264_no_edit_list.mp4": replace(SHORT, muxer_options={"use_editlist": "0"}),
    "h264_8x6.mp4": Clip(size=(8, 6), frames=20),
    "hevc_temporal_layers.mp4": Clip("libx265", x265("temporal-layers=3"), frames=40),
    "hevc_open_gop.ts": replace(awkward.HEVC_OPEN, container="mpegts"),
    "av1_10bit.webm": Clip("libsvtav1", awkward.svt(8), "webm", pix_fmt="yuv420p10le", frames=20),
    "vp8.webm": Clip("libvpx", {"g": "12"}, "webm", frames=30),
    "vp9.ivf": Clip("libvpx-vp9", {"g": "12"}, "ivf", frames=30),
    "wmv2.wmv": Clip("wmv2", {"g": "12"}, "asf", frames=30),
    "flv1.flv": Clip("flv", {"g": "12"}, "flv", frames=30),
    "h263.3gp": Clip("h263", {"g": "12"}, "3gp", size=(128, 96), frames=30),
    "prores.mov": replace(FEW, codec="prores_ks", container="mov", pix_fmt="yuv422p10le"),
    "mjpeg.mov": replace(FEW, codec="mjpeg", container="mov", pix_fmt="yuvj422p", color_range=FULL),
    "png.mov": replace(FEW, codec="png", container="mov", pix_fmt="rgb24"),
    "qtrle.mov": Clip("qtrle", {"g": "5"}, "mov", pix_fmt="rgb24", frames=12),
    "raw_bgr.avi": replace(FEW, codec="rawvideo", container="avi", pix_fmt="bgr24"),
    "raw.y4m": replace(FEW, codec="rawvideo", container="yuv4mpegpipe"),
    "huffyuv.avi": replace(FEW, codec="huffyuv", container="avi", pix_fmt="yuv422p"),
    "ffv1_rgb.mkv": replace(FEW, codec="ffv1", container="matroska", pix_fmt="bgr0"),
    "animation.gif": replace(FEW, codec="gif", container="gif", pix_fmt="rgb8"),
    "rotation_180.mp4": replace(FEW, rotation=180),
    "rotation_270.mp4": replace(FEW, rotation=-90),
    "rotation_90.mkv": replace(FEW, rotation=90, container="matroska"),
}


def remux(path, data, change):
    """Copy a stream, calling `change(output stream, packet, number)` on the way."""
    with av.open(data) as source, av.open(str(path), "w") as out:
        video = out.add_stream_from_template(source.streams.video[0])
        for number, packet in enumerate(p for p in source.demux(video=0) if p.size):
            change(video, packet, number)
            packet.stream = video
            out.mux(packet)


def mirrored(path, degrees):
    def change(video, packet, number):
        if number == 0:
            video.set_display_rotation(degrees, hflip=True)

    remux(path, awkward.encoded(path, FEW), change)


def stamped_in_decode_order(path):
    """B-frames with pts equal to dts, as `ffmpeg -i raw.h264 -c copy` writes them."""

    def change(video, packet, number):
        packet.pts = packet.dts = round(Fraction(number, 30) / packet.time_base)

    remux(path, awkward.encoded(path, SHORT), change)


def all_called_keyframes(path):
    def change(video, packet, number):
        packet.is_keyframe = True

    remux(path, awkward.encoded(path, replace(SHORT, options=x264("bframes=0"))), change)


def overlapping_join(path):
    """Two parts, of which the second begins before the first has ended."""

    def change(video, packet, number):
        frame = round(Fraction(1, 30) / packet.time_base)
        packet.dts = (number - 60) * frame // 8
        packet.pts += 100 * frame - (5 * frame // 2 if number >= 12 else 0)

    remux(path, awkward.encoded(path, SHORT), change)


def palette(path):
    random = np.random.default_rng(0)
    colours = random.integers(0, 256, (256, 4), np.uint8)
    colours[:, 0] = 255
    with av.open(str(path), "w") as out:
        video = out.add_stream("rawvideo", rate=30, width=32, height=16, pix_fmt="pal8")
        for _ in range(6):
            indexes = random.integers(0, 256, (16, 32), np.uint8)
            out.mux(video.encode(av.VideoFrame.from_ndarray((indexes, colours), format="pal8")))


def main(folder):
    for name, clip in ENCODED.items():
        awkward.encode(folder / name, clip)
    mirrored(folder / "mirrored.mp4", 0)
    mirrored(folder / "mirrored_90.mp4", 90)
    stamped_in_decode_order(folder / "pts_in_decode_order.mp4")
    stamped_in_decode_order(folder / "pts_in_decode_order.mkv")
    all_called_keyframes(folder / "all_called_keyframes.mp4")
    overlapping_join(folder / "overlapping_join.mp4")
    awkward.trim(folder / "hevc_starts_mid_gop.mp4", awkward.HEVC_OPEN, start=0, skip_packets=5)
    palette(folder / "palette.avi")
    # Only the second part has its parameter sets in the stream, and they replace the first's.
    second = Clip(options=x264("repeat-headers=1:cabac=0"), frames=24, first_number=24)
    awkward.concatenate(folder / "late_parameter_sets.mp4", [Clip(frames=24), second])
    clip = Clip(options=x264("open-gop=1:repeat-headers=1", gop=14))
    for name in ("mp4", "ts"):
        path = folder / f"h264_cut_at_open_gop.{name}"
        awkward.trim(path, clip, start=0, skip_packets=awkward.keyframe_packet(path, clip, 1))
    path, clip = folder / "intra_refresh_cut.mp4", Clip(options=awkward.INTRA_REFRESH)
    awkward.trim(path, clip, start=0, skip_packets=awkward.keyframe_packet(path, clip, 1))
