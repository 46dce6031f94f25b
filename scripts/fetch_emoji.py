"""Fetch and render the pictures that the bundled model is trained on.

    python scripts/fetch_emoji.py data/emoji

Needs npm and resvg-py. Writes STYLE/SUBJECT.png, so each file's name is its caption.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import resvg_py

from vargen.files import write_bytes

# Noto Emoji (Apache-2.0), Fluent Emoji (MIT) and Twemoji (CC-BY-4.0); see NOTICE.
VERSIONS = {"noto": "1.2.9", "fluent-emoji-flat": "1.2.6", "twemoji": "1.2.5"}
SIDE = 256


def fetch_icons(style: str) -> dict[str, Any]:
    """One Iconify collection, from its npm package."""
    package = f"@iconify-json/{style}@{VERSIONS[style]}"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["npm", "pack", "--silent", package], cwd=folder, check=True)
        with tarfile.open(next(Path(folder).glob("*.tgz"))) as archive:
            member = archive.extractfile("package/icons.json")
            if member is None:
                raise SystemExit(f"{package} has no icons.json.")
            return json.load(member)


def render(collection: dict[str, Any], name: str) -> bytes:
    """One icon as a PNG."""
    icon = collection | collection["icons"][name]
    box = " ".join(str(icon.get(key, 0)) for key in ("left", "top", "width", "height"))
    svg = (
        '<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" '
        f'width="{SIDE}" height="{SIDE}" viewBox="{box}">{icon["body"]}</svg>'
    )
    return bytes(resvg_py.svg_to_bytes(svg_string=svg, skip_system_fonts=True))


def main() -> None:
    parser = argparse.ArgumentParser(description="Fetch the bundled model's training pictures.")
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    subjects = Path(__file__).with_name("subjects.txt").read_text().splitlines()
    for style in VERSIONS:
        collection = fetch_icons(style)
        for subject in subjects:
            path = folder / style / f"{subject}.png"
            if not path.exists():
                write_bytes(path, render(collection, subject.replace(" ", "-")))
    print(f"{len(subjects)} subjects in {len(VERSIONS)} styles are in {folder}")


if __name__ == "__main__":
    main()
