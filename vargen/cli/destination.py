"""Where a command's pictures go. No file is replaced unless the user asked."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vargen.utils.errors import VargenError
from vargen.utils.files import check_writable, user_path

if TYPE_CHECKING:
    from vargen.png import Settings


OTHER_VIDEO_SUFFIXES = (".mov", ".mkv", ".webm", ".avi")  # meant as files, so they are refused


class Destination:
    """`--output`: a folder, or a file by its image or video suffix. Checked before any work."""

    def __init__(self, output: Path, count: int, overwrite: bool, clips: bool = False) -> None:
        from vargen.data.image_files import IMAGE_SUFFIXES
        from vargen.png import file_format
        from vargen.video import VIDEO_SUFFIXES, load_av, video_suffix

        self.output, self.count, self.overwrite = user_path(output), count, overwrite
        self.clips, suffix = clips, output.suffix.lower()
        named = suffix in (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, *OTHER_VIDEO_SUFFIXES)
        self.is_file = named and not self.output.is_dir()
        if clips and not (self.is_file and video_suffix(output) == ".gif"):
            load_av()
        if self.is_file:
            if not clips:
                file_format(output)
            paths = map(self._numbered, range(0 if overwrite else count))
            if taken := next((path for path in paths if path.exists()), None):
                raise VargenError(f"{taken} exists. Choose another --output, or add --overwrite.")
        check_writable(self.output.parent if self.is_file else self.output)

    def save(self, image: Any, index: int, name: str, settings: Settings | None) -> Path:
        """Write picture number `index`. In a folder, it is called `name` or the next free name."""
        from vargen.png import save_image
        from vargen.video import save_video

        save: Any = save_video if self.clips else save_image
        suffix = ".mp4" if self.clips else ".png"
        if self.is_file:
            save(image, self._numbered(index), settings, self.overwrite)
            return self._numbered(index)
        stem = name if self.count == 1 else f"{self._number(index)}-{name}"
        for copy in itertools.count(1):
            path = self.output / f"{stem}{f'-{copy}' if copy > 1 else ''}{suffix}"
            try:
                save(image, path, settings, self.overwrite)
                break
            except FileExistsError:
                if not path.is_symlink() and not path.exists():
                    raise
        return path

    def _number(self, index: int) -> str:
        return str(index).zfill(len(str(self.count - 1)))

    def _numbered(self, index: int) -> Path:
        if self.count == 1:
            return self.output
        return self.output.with_stem(f"{self.output.stem}-{self._number(index)}")
