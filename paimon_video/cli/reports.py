"""Each command's report as lines of text."""

import datetime
from collections.abc import Iterator
from typing import Any

from paimon_video.cli.tables import TableArguments, config_file
from paimon_video.cli.terminal import aligned
from paimon_video.inspection.info import CLIP, in_units
from paimon_video.inspection.target import Target

Report = dict[str, Any]


def info(report: Report) -> Iterator[str]:
    counts = (
        ""
        if report["frames"] is None
        else f"{report['episodes']:,} episodes, {report['frames']:,} frames "
    )
    at = f"at snapshot {report['snapshot']}" if report["snapshot"] else "and no snapshot yet"
    yield f"{report['table']}: {counts}{at}"
    yield f"columns: {', '.join(report['columns'])}"
    for each in report["snapshots"]:
        time = datetime.datetime.fromtimestamp(each["time_millis"] / 1000)
        yield f"snapshot {each['id']}: {each['kind'].lower()}, {time:%Y-%m-%d %H:%M}"
    tags = [
        f"{name} (snapshot {number})" if number else f"{name} (cut short: pin it again)"
        for name, number in report["tags"].items()
    ]
    yield f"tags: {', '.join(tags) or 'none'}"
    if cameras := report["cameras"]:
        rows = [
            (
                name,
                c["codec"],
                c["width"] and f"{c['width']}x{c['height']}",
                c["fps"],
                c["gop"],
                c["videos"],
                in_units(c["bytes"]),
                c["waste"],
                c["clip_waste"],
            )
            for name, c in cameras.items()
        ]
        heading = "camera", "codec", "size", "fps", "GOP", "videos", "bytes", "waste", "in clips"
        yield from ("", *aligned([heading, *rows]), "")
        yield (
            "Waste is the most frames decoded for one used, in uniform order: for single frames, "
            f"and in clips of {CLIP}."
        )
    yield from report["advice"]
    if report["snippet"]:
        yield from ("", *report["snippet"].split("\n"))


def snippet(table: TableArguments, target: Target, report: Report) -> str | None:
    """Return a program that reads the table. Its strings are ASCII, so they show as they are."""
    if not report["cameras"] or report["is_faulty"]:
        return None
    lines, opening = ["import paimon_video as pv"], ascii(table.location)
    if config := config_file(table.location, table.config):
        lines.append("from pypaimon.cli.cli import load_catalog_config")
        opening += f", options=load_catalog_config({str(config)!a})"
    at = {"tag_name": table.tag, "snapshot_id": table.snapshot}
    scan = f"table.scan({''.join(f'{k}={v!a}' for k, v in at.items() if v is not None)})"
    arguments = [scan + (f".where({table.where!a})" if table.where else "")]
    arguments.append(f"columns={target.cameras!a}")
    usual = Target(target.query).layout
    arguments += [f"{key}={value!a}" for key, value in target.layout.items() if value != usual[key]]
    decodes = {}
    for name, camera in report["cameras"].items():
        given = {"size": (camera["height"], camera["width"]) if camera.get("is_mixed") else None}
        given["frame_column"] = target.decodes()[name].frame_column  # type: ignore[assignment]
        inner = ", ".join(f"{key}={value!a}" for key, value in given.items() if value)
        if inner or name not in {*target.query.video_columns, target.expand}:
            decodes[name] = f"{name!a}: pv.Decode({inner})"
    arguments += [f"decode={{{', '.join(decodes.values())}}}"] * bool(decodes)
    arguments += ["gaps='split'"] * report["has_gaps"] + ["window_size=2", "boundary='pad'"]
    lines += ["", f"table = pv.open_table({opening})", "dataset = pv.ContiguousWindowDataset("]
    lines += [*(f"    {argument}," for argument in arguments), ")"]
    return "\n".join([*lines, "loader = pv.WindowLoader(dataset, batch_size=32, shuffle='local')"])


def verify(report: Report) -> Iterator[str]:
    for problem in report["problems"]:
        where = [f"episode {problem['episode']}"] * (problem["episode"] is not None)
        where += filter(None, [problem["column"]])
        yield f"{', '.join(where) or report['table']}: {problem['kind']}: {problem['detail']}"
    if not report["cameras"]:
        yield "No video was checked. Name a column of paths or bytes with --expand or --decode."
    if not report["problems"]:
        yield f"No problems in {report['rows_checked']:,} rows of {report['table']}."
    elif report["filter"] and not report["filter"].isprintable():
        yield "--json has the filter that leaves these out; a terminal cannot show it."
    elif report["filter"]:
        yield from ("", "This filter leaves the bad episodes out:", report["filter"])
    elif report["bad_episodes"]:
        yield "No filter can name these episodes. Use another --group-key."


def bench(report: Report) -> Iterator[str]:
    yield f"{report['table']}: windows of {report['window']}, batches of {report['batch_size']}"
    rows = [
        (name, f"{way['samples_per_second']:,.0f}", way["decoded_per_delivered"])
        for name, way in report["ways"].items()
    ]
    yield from aligned([("", "samples/s", "decodes a frame"), *rows])
    yield report["advice"]


def imported(report: Report) -> Iterator[str]:
    yield "Added {episodes:,} episodes with {frames:,} frames to {table}.".format_map(report)
    yield f"columns: {', '.join(f'{name} {kind}' for name, kind in report['columns'].items())}"
    if cut := report["cut"]:
        yield (
            f"The list's third and fourth fields were read as start and end, in {cut['unit']}. "
            f"That kept {cut['kept']:,} of those videos' {cut['of']:,} frames."
        )
    if segments := report["segments"]:
        yield f"segments: {segments['rows']:,} added to {segments['table']}"
    if report["classes"]:
        yield f"labels: {', '.join(f'{n} {name}' for n, name in enumerate(report['classes']))}"


def transcoded(report: Report) -> Iterator[str]:
    yield f"Wrote {report['table']}."
    for name, psnr in report["psnr"].items():
        yield f"{name}: {'without loss' if psnr is None else f'PSNR {psnr:.1f} dB'}"
