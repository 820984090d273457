"""Lists and downloads repositories on the Hugging Face hub, through `huggingface_hub` and its cache."""

import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]  # of whichever client it uses
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from headrace.errors import HeadraceError, ModelError
from headrace.formats.checkpoint import CheckpointTensor
from headrace.formats.gguf import GgufFile, shard_names
from headrace.formats.gguf_header import Header, IncompleteHeaderError, read_header
from headrace.progress import Progress
from headrace.sizes import MIB

LISTING_TIMEOUT_SECONDS = 15
FIRST_RANGE = MIB  # enough for a later shard's header; one with a vocabulary takes up to 16 MiB

# GGUF files that accompany a model: vision projectors, importance matrices and draft heads.
_COMPANION = re.compile(r"mmproj|imatrix|^(mtp|eagle3|dflash)-", re.IGNORECASE)


class HubUnreachableError(ModelError):
    """The hub did not respond, as opposed to refusing."""


def cached_folder(repository: str) -> Path | None:
    """Returns the folder of the files downloaded so far. Never uses the network."""
    with _hub_errors(repository), suppress(errors.LocalEntryNotFoundError):
        return Path(huggingface_hub.snapshot_download(repository, local_files_only=True, allow_patterns=[]))
    return None


def remote_files(repository: str) -> list[str]:
    with _hub_errors(repository):
        listing = huggingface_hub.model_info(repository, timeout=LISTING_TIMEOUT_SECONDS)
    return [file.rfilename for file in listing.siblings or ()]


def download(repository: str, name: str, progress: Progress) -> Path:
    """Downloads one file to the hub's cache, where it appears only once it is complete."""
    with _hub_errors(repository):
        bar = _reporting_bar(f"Downloading {PurePosixPath(name).name}", progress)
        return Path(huggingface_hub.hf_hub_download(repository, name, tqdm_class=bar))


def remote_gguf(repository: str, name: str) -> GgufFile:
    """Fetches the headers of the model that begins with this shard, and none of its weights."""
    names = shard_names(name)
    with _hub_errors(repository), ThreadPoolExecutor(8) as pool:
        headers = pool.map(lambda name: _remote_header(repository, name), names)
        return GgufFile(Path(repository, name), {header.metadata.path: header for header in headers})


def remote_tensors(repository: str) -> dict[str, CheckpointTensor]:
    """Lists a remote checkpoint's tensors. Their values cannot be read."""
    with _hub_errors(repository):
        files = huggingface_hub.get_safetensors_metadata(repository).files_metadata
    return {
        name: CheckpointTensor(name, tensor.dtype, tuple(tensor.shape), Path(repository, file), 0)
        for file, contents in files.items()
        for name, tensor in contents.tensors.items()
    }


def gguf_models(files: Collection[str]) -> list[str]:
    """Returns the first shard of each model among a repository's files."""
    ggufs = (name for name in files if name.endswith(".gguf"))
    return sorted({shard_names(name)[0] for name in ggufs if not _COMPANION.search(PurePosixPath(name).name)})


def find_quant(models: Collection[str], quant: str) -> str | None:
    """Finds the model with `quant` as a whole word of its name: F16 is not BF16, nor Q4_K Q4_K_M."""
    word = re.compile(rf"(?<![^-./_]){re.escape(quant)}(?![^-.])", re.IGNORECASE)
    # The shortest name is the plain one: Q8_0 before Q8_0-imat, IQ1_S before UD-IQ1_S.
    return min(filter(word.search, models), key=len, default=None)


def _remote_header(repository: str, name: str) -> Header:
    """Fetches growing ranges until the header parses, since it does not state its own length."""
    url, beginning = huggingface_hub.hf_hub_url(repository, name), b""
    while True:
        last = max(FIRST_RANGE, 4 * len(beginning)) - 1
        headers = build_hf_headers() | {"Range": f"bytes={len(beginning)}-{last}"}
        with huggingface_hub.get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=LISTING_TIMEOUT_SECONDS
        ) as response:
            huggingface_hub.hf_raise_for_status(response)
            size = response.headers.get("Content-Range", "").partition("/")[2]
            if not size.isdecimal() or not (more := response.read()):
                raise ModelError(
                    f"the hub does not serve parts of {name}; download {repository} to plan for it"
                )
        beginning += more
        with suppress(IncompleteHeaderError):
            return read_header(Path(repository, name), beginning, int(size))


def _reporting_bar(stage: str, progress: Progress) -> type[tqdm]:
    """Forwards the client's progress bars to `progress`. A file may have two, and the one in front counts."""
    furthest = 0

    class Bar(tqdm):
        def __init__(self, *, total: int | None = None, initial: int = 0, **style: Any) -> None:
            super().__init__(total=total, initial=initial, disable=True)  # type: ignore[no-untyped-call]
            self.file_size = total or 0

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            self.n += n or 0
            furthest = max(furthest, int(self.n))
            progress(stage, min(furthest, self.file_size), self.file_size)

    return Bar


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    """Turns the client's exceptions into messages for users."""
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{repository} is gated: accept its terms on the hub, then log in with `hf auth login`"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{repository} is neither a local path nor a repository on the hub; "
            "if it is private, log in with `hf auth login`"
        ) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        failure = HubUnreachableError if status >= 500 or status == 429 else ModelError
        raise failure(
            f"{repository} is not a local path, and the hub answered HTTP {status} for it"
        ) from error
    except (HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
        raise HubUnreachableError(
            f"{repository} is not fully downloaded, and the hub cannot be reached: {_first_line(error)}"
        ) from error
    except errors.SafetensorsParsingError as error:
        raise ModelError(f"{repository} is damaged: {_first_line(error)}") from error
    except (OSError, RuntimeError) as error:  # the Xet back end raises the latter
        raise HeadraceError(f"cannot download {repository}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
