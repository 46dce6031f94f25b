"""Sets of pictures that are read one at a time: a folder, a zip archive or ADM's `.npz`."""

from __future__ import annotations

import io
import json
import posixpath
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from vargen.data.image_files import find_images, is_image_name, warn_of_left_out
from vargen.data.images import read_image
from vargen.metrics import arrays
from vargen.metrics.arrays import ADM_KEY, open_archive
from vargen.metrics.records import Records, recorded_prompt
from vargen.png import KEY
from vargen.utils.errors import VargenError
from vargen.utils.files import atomic_path, is_hidden, natural_order

Loader = Callable[[], Image.Image]  # decoding is deferred, so that threads can share it
ADM_MEMBER = f"{ADM_KEY}.npy"


@dataclass(frozen=True)
class ImageSet:
    """Images in a fixed order. Each call of `loaders` starts a new pass.

    Attributes:
        files: Each image's path below `root`, if they have names.
    """

    name: str
    count: int
    loaders: Callable[[], Iterator[Loader]]
    files: Sequence[str] = ()
    root: str = ""

    @classmethod
    def of_files(cls, name: str, paths: Sequence[Path]) -> ImageSet:
        """These image files, in this order."""
        return cls(name, len(paths), lambda: (partial(read_image, path) for path in paths))

    def select(self, indices: Sequence[int]) -> ImageSet:
        """The images at these ascending indices."""
        kept, files = set(indices), [self.files[at] for at in indices if self.files]

        def loaders() -> Iterator[Loader]:
            return (load for at, load in enumerate(self.loaders()) if at in kept)

        return replace(self, count=len(kept), loaders=loaders, files=files)

    def new_records(self) -> Records:
        """For one pass. Only a folder or a zip may mix runs: a benchmark guards its own."""
        return Records(self.name, one_run=bool(self.files))

    def recorded_prompts(self) -> list[str] | None:
        """The prompts that `vargen generate` wrote into the files, if every one has its own."""
        prompts, records = [], self.new_records()
        for load in self.loaders():
            records.add(load())
            if (prompt := records.prompts[-1]) is None:
                return None
            prompts.append(prompt)
        return prompts


def open_images(path: Path) -> ImageSet:
    """The images at a path, in natural order: `2.png` comes before `10.png`."""
    if path.is_dir():
        paths = sorted(find_images(path), key=natural_order)
        _refuse_mixed_run(path, {one.parent for one in paths})
        files = [one.relative_to(path).as_posix() for one in paths]
        images = replace(ImageSet.of_files(str(path), paths), files=files, root=str(path.resolve()))
    elif not path.exists():
        raise VargenError(f"{path} does not exist. Check the path.")
    elif headers := arrays.array_headers(path):
        images = _array_images(path, headers)
    elif zipfile.is_zipfile(path):
        images = _zipped_images(path)
    else:
        raise VargenError(f"{path} is not a folder of images, a whole zip or an .npz. Give one.")
    if not images.count:
        raise VargenError(f"{path} holds no images. Check the path.")
    return images


def _refuse_mixed_run(path: Path, folders: set[Path]) -> None:
    for folder in sorted(folders) if len(folders) > 1 else ():
        method = folder.resolve()
        run = method.parent.parent
        if (run / "run.json").is_file() and (run / "records" / method.name).is_dir():
            raise VargenError(
                f"{path} mixes the images of a benchmark run with others. "
                f"Name one method's folder, such as {folder}."
            )


def _zipped_images(path: Path) -> ImageSet:
    with open_archive(path) as archive:
        listed = archive.infolist()
        named = [(PurePosixPath(one.filename.replace("\\", "/")), one) for one in listed]
        members = [(name, one) for name, one in named if not one.is_dir() and not is_hidden(name)]
        others = [(n, partial(archive.open, one)) for n, one in members if not is_image_name(n)]
        warn_of_left_out(path, others)
    chosen = [member for member in members if is_image_name(member[0])]
    chosen.sort(key=lambda member: natural_order(member[0]))

    def loaders() -> Iterator[Loader]:
        with open_archive(path) as archive:
            for name, one in chosen:
                yield partial(read_image, io.BytesIO(archive.read(one)), f"{name} in {path}")

    root = posixpath.commonpath([str(name.parent).lstrip("/") for name, _ in chosen] or [""])
    files = [str(name).lstrip("/").removeprefix(f"{root}/") for name, _ in chosen]
    return ImageSet(str(path), len(chosen), loaders, files, root)


def _array_images(path: Path, headers: dict[str, arrays.Header]) -> ImageSet:
    key = arrays.image_key(headers)
    shape, by_column, dtype = headers[key] if key else ((), False, None)
    if key is None or dtype != np.uint8 or by_column or shape[3] != 3 or 0 in shape[1:]:
        raise VargenError(
            f"{path} holds {arrays.contents(headers)}. Save images as {ADM_KEY}, uint8 "
            "[images, height, width, 3] in C order. As statistics, save mu and sigma, or feats."
        )
    arrays.refuse_batches(path, headers, key)
    count, height, width, _ = shape
    prompts = arrays.read_texts(path, arrays.PROMPTS_KEY)

    def loaders() -> Iterator[Loader]:
        # np.load would hold all 10 GB of a 50,000-image file at once.
        with arrays.open_array(path, key) as file:
            arrays.read_header(file)
            for index in range(count):
                image = Image.frombytes("RGB", (width, height), file.read(height * width * 3))
                if len(prompts) == count:
                    image.info[KEY] = json.dumps({"prompt": prompts[index]})
                yield image.copy

    return ImageSet(str(path), count, loaders)


def write_adm_npz(images: ImageSet, path: Path) -> None:
    """Write pictures of one size as `arr_0`, uint8 [images, height, width, 3], streaming."""
    width, height = size = next(images.loaders())().size
    header = {"descr": "|u1", "fortran_order": False, "shape": (images.count, height, width, 3)}
    prompts = []
    with atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        with archive.open(ADM_MEMBER, "w", force_zip64=True) as file:
            np.lib.format.write_array_header_1_0(file, header)
            for load in images.loaders():
                if (image := load()).size != size:
                    raise VargenError(f"{images.name} mixes picture sizes. An .npz holds one size.")
                file.write(image.tobytes())
                prompts.append(recorded_prompt(image))
        if (packed := arrays.pack_texts(prompts)) is not None:
            with archive.open(f"{arrays.PROMPTS_KEY}.npy", "w") as file:
                np.save(file, packed)
