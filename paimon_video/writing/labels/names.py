"""Which cells of a label file name which videos."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from paimon_video.errors import DataError
from paimon_video.writing.folders import is_video_name

_TITLES = {"path", "file", "filename", "file_name", "file name", "video", "clip", "name"}
_CUT = re.compile(r"(.+)_(\d{6})_\d{6}")  # As Kinetics names a clip: its id, start and end.


def is_title(cell: str) -> bool:
    """Whether it is a usual name for the column of videos."""
    return cell.lower() in _TITLES


def cut_from(video: str) -> int | None:
    """Return the second at which a file was cut out of a longer video, if its name says so."""
    match = _CUT.fullmatch(Path(video).stem)
    return int(match[2]) if match else None


class Names:
    """Finds videos by the end of their path, with or without the extension."""

    def __init__(self, videos: Iterable[str]) -> None:
        self._videos: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
        for video in videos:
            *folders, name = self._parts(str(Path(video).absolute()))
            stem = PurePosixPath(name).stem
            cut = _CUT.fullmatch(stem)
            for start in range(len(folders) + 1):
                for last in (name, stem, cut[1] if cut else stem):
                    self._videos[*folders[start:], last].add(video)

    @staticmethod
    def _parts(path: str) -> tuple[str, ...]:
        text = unicodedata.normalize("NFC", path.replace("\\", "/")).casefold()
        return tuple(part for part in text.split("/") if part not in ("", ".", ".."))

    def find(self, cell: str) -> set[str]:
        parts = self._parts(cell)
        is_absolute = cell.startswith(("/", "\\")) or ":" in cell[:6]  # Perhaps on another machine.
        ends = (parts[start:] for start in range(len(parts) if is_absolute else 1))
        found = next((self._videos[end] for end in ends if end in self._videos), set())
        if len(found) > 1:  # Ids, such as YouTube's, may differ in case alone.
            return {video for video in found if cell in video} or found
        return found

    def key_column(self, rows: Sequence[Sequence[str]]) -> tuple[int, int]:
        """Return how many videos the best column names, and that column."""
        found: defaultdict[int, dict[int, set[str]]] = defaultdict(dict)  # By column and row.
        for number, row in enumerate(rows):
            for column, cell in enumerate(row):
                if videos := self.find(cell):
                    found[column][number] = videos

        def rank(column: int) -> tuple[bool, int, bool]:
            is_titled = any(is_title(row[column]) for row in rows[:20] if column < len(row))
            has_extensions = any(is_video_name(rows[number][column]) for number in found[column])
            return has_extensions, len(set().union(*found[column].values())), is_titled

        if not found:
            return 0, 0
        best, *others = sorted(found, key=rank, reverse=True)
        # Row numbers and ids match videos named 1, 2, 3 as well as their real names do.
        for other in others:
            if rank(other) == rank(best) and found[other] != found[best]:
                raise DataError(
                    f"Columns {best + 1} and {other + 1} of the labels could both name the videos. "
                    "Call the right one `file`, or give its values their extensions."
                )
        return rank(best)[1], best


def no_match(where: str) -> DataError:
    return DataError(
        f"No column of {where} names any of the videos. It needs one with their files."
    )
