"""Files from the Hugging Face hub. What is in its cache is used without any request."""

from __future__ import annotations

import errno
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    OfflineModeIsEnabled,
    RevisionNotFoundError,
)
from huggingface_hub.utils import http_stream_backoff

from vargen.checkpoints.access import DEFAULT_ACCESS, Access
from vargen.checkpoints.checkpoint import WEIGHT_NAMES
from vargen.checkpoints.licences import LICENCES
from vargen.checkpoints.shards import shard_names
from vargen.utils.errors import VargenError, quoted
from vargen.utils.files import format_bytes, user_path

LARGE_BYTES = 50_000_000
_UNWRITABLE = (errno.ENOSPC, errno.EACCES, errno.EROFS, errno.ENOTDIR)
_BUSY = (429, 500, 502, 503, 504)
T = TypeVar("T")


class MissingFileError(VargenError):
    """The repository exists, but has no such file."""


def download(repo: str, *names: str, access: Access = DEFAULT_ACCESS) -> Path:
    """Fetch files unless they are cached, and return their folder, which their commit names."""
    missing = [name for name in names if cached(repo, name, access) is None]
    if missing:
        _announce(repo, sum(_size(repo, name, access) for name in missing), _cache(access))
    # A download may move the cache on to a later commit, where the other files are then sought.
    for name in (*missing, *names):
        with _explained(repo, name, access, started=True):
            path = cached(repo, name, access) or _fetch(repo, name, access)
    return path.parents[name.count("/")]


def download_optional(repo: str, name: str, access: Access = DEFAULT_ACCESS) -> Path | None:
    """A file, or None if the repository is known to lack it. Any other failure is an error."""
    if not isinstance(_look_up(repo, name, access), str | None):  # the cache's mark of absence
        return None
    try:
        return download(repo, name, access=access) / name
    except MissingFileError:
        with suppress(EntryNotFoundError, HfHubHTTPError):
            _fetch(repo, name, access)  # leaves that mark, so that the next run works offline
        return None


def download_weights(
    repo: str,
    beside: Sequence[str] = (),
    prefixes: tuple[str, ...] = ("",),
    access: Access = DEFAULT_ACCESS,
    name: str | None = None,
) -> Path:
    """Fetch a model's weights in one format only, and return their folder.

    Args:
        beside: Other files to fetch.
        prefixes: Shards that hold no key with one of these are skipped.
        name: The file or index, if it is not the first of `WEIGHT_NAMES` that the repository has.
    """
    held = (name for name in WEIGHT_NAMES if cached(repo, name, access))
    name, shards = name or next(held, None) or _weights_name(repo, access), []
    if name.endswith(".json"):
        shards = shard_names(download(repo, name, access=access) / name, prefixes)
    return download(repo, *beside, name, *shards, access=access)


def cached(repo: str, name: str, access: Access = DEFAULT_ACCESS) -> Path | None:
    """Where the cache holds a file, if it does."""
    found = _look_up(repo, name, access)
    return Path(found) if isinstance(found, str) else None


def _weights_name(repo: str, access: Access) -> str:
    for name in WEIGHT_NAMES:
        try:
            _size(repo, name, access)
        except MissingFileError:
            continue
        return name
    raise VargenError(
        f"{repo} has no model.safetensors or pytorch_model.bin, whole or sharded. "
        f"Name its checkpoint, as in {repo}/FILE."
    )


def _cache(access: Access) -> Path:
    return user_path(access.cache_dir or constants.HF_HUB_CACHE).absolute()


def _look_up(repo: str, name: str, access: Access) -> object:
    with _explained(repo, name, access):
        return try_to_load_from_cache(repo, name, _cache(access), access.revision)


def _fetch(repo: str, name: str, access: Access) -> Path:
    revision, token, cache = access.revision, access.token, _cache(access)
    fetch = partial(hf_hub_download, repo, name, revision=revision, cache_dir=cache, token=token)
    return Path(str(_retried(fetch)))


def _retried(call: Callable[[], T]) -> T:
    """If the hub is busy, wait with the client's back-off until it answers, and call again.

    The client's own retries miss a file's body, and wait half a minute where there is no network.
    """
    try:
        return call()
    except HfHubHTTPError as error:
        if error.response.status_code not in _BUSY:
            raise
        refused = error.response.request
    with http_stream_backoff(
        "HEAD" if refused.method == "HEAD" else "GET",
        str(refused.url),
        headers=refused.headers,
        timeout=constants.HF_HUB_ETAG_TIMEOUT,
        retry_on_status_codes=_BUSY,
    ):
        pass  # the body is left unread
    return call()


def _size(repo: str, name: str, access: Access) -> int:
    """Every download starts here."""
    if access.local_files_only:
        raise VargenError(
            f"{name} of {_at(repo, access)} is not cached in {_cache(access)}, and "
            "local_files_only forbids downloading it. Download it, or give a local copy's path."
        )
    with _explained(repo, name, access):
        address = hf_hub_url(repo, name, revision=access.revision)
        return _retried(lambda: get_hf_file_metadata(address, token=access.token)).size or 0


def _at(repo: str, access: Access) -> str:
    return f"{repo} at revision {access.revision}" if access.revision else repo


def _announce(repo: str, size: int, cache: Path) -> None:
    if size < LARGE_BYTES:
        return
    free = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free
    if size > free:
        raise VargenError(
            f"{repo} needs {format_bytes(size)}, but {cache} has {format_bytes(free)} free. "
            "Free some space, or set HF_HOME or cache_dir to a folder on another disk."
        )
    licence = LICENCES.get(repo)
    terms = f"{licence.name}, {licence.url}" if licence else f"see {constants.ENDPOINT}/{repo}"
    # On standard error, where the client's progress bar follows.
    print(
        f"Downloading {format_bytes(size)} from {repo} to {cache}. Licence: {terms}",
        file=sys.stderr,
    )


@contextmanager
def _explained(repo: str, name: str, access: Access, started: bool = False) -> Iterator[None]:
    """Turn the client's failures into advice."""
    try:
        yield
    except HFValidationError as error:
        raise VargenError(
            f"{quoted(repo)} is neither a path that exists nor a hub id such as owner/name."
        ) from error
    except OfflineModeIsEnabled as error:
        raise VargenError(
            f"{name} of {_at(repo, access)} is not cached, and HF_HUB_OFFLINE forbids "
            "downloading it. Unset that variable, or give the path of a local copy."
        ) from error
    except HfHubHTTPError as error:
        raise _refusal(repo, name, access, error) from error
    except Exception as error:  # each transport behind the client has its own exceptions
        if isinstance(cause := error.__cause__, HfHubHTTPError):  # "not in the local cache"
            raise _refusal(repo, name, access, cause) from error
        reason = str(error).partition("\n")[0][:160] or type(error).__name__
        if isinstance(error, OSError) and error.errno in _UNWRITABLE:
            problem = f"Cannot write {name} to {_cache(access)} ({error.strerror})"
            fix = "Free some space, or set HF_HOME or cache_dir to a folder that you can write to"
        elif started:
            problem = f"The download of {name} from {repo} broke off ({reason})"
            fix = "Run the command again; finished files are kept"
        else:
            problem = f"Cannot reach {constants.ENDPOINT} for {name} of {repo} ({reason})"
            bundled = " or use `mini`, which is bundled" if repo in LICENCES else ""
            fix = f"Check the network, or give the path of a local copy{bundled}"
        raise VargenError(f"{problem}. {fix}.") from error


def _refusal(repo: str, name: str, access: Access, error: HfHubHTTPError) -> VargenError:
    status = error.response.status_code
    said = f", saying {quoted(error.server_message, 400)}" if error.server_message else ""
    if isinstance(error, GatedRepoError) or status == 403:
        return VargenError(
            f"The hub refused access to {repo} (HTTP {status}){said}. If the model is gated, "
            f"accept its licence at {constants.ENDPOINT}/{repo} and log in with `hf auth login`. "
            "Otherwise check your proxy, or give the path of a local copy."
        )
    if isinstance(error, RevisionNotFoundError):
        return VargenError(
            f"{repo} has no revision {access.revision}. Give a branch, a tag or a commit of it."
        )
    # A mirror may answer 404 without saying whether the file or the repository is missing.
    unexplained = status == 404 and "x-error-code" not in error.response.headers
    if isinstance(error, EntryNotFoundError) or unexplained:
        bare = f", or name a checkpoint as {repo}/FILE.pt" if name == "config.json" else ""
        return MissingFileError(
            f"{name} was not found in {_at(repo, access)} (HTTP 404). Check the name{bare}."
        )
    if status in (401, 404):
        return VargenError(
            f"{repo} was not found on the hub (HTTP {status}), and is no local path. Check the "
            "spelling; for a private model, log in with `hf auth login`."
        )
    fix = "Try again later" if status in _BUSY else "Check your account with `hf auth whoami`"
    return VargenError(
        f"The hub answered HTTP {status} for {name} of {repo}{said}. {fix}, or give the path of a "
        "local copy."
    )
