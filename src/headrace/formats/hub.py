"""Asks the Hugging Face hub about a repository, through `huggingface_hub` and with its login."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]  # of whichever client it uses
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from headrace.errors import HeadraceError, ModelError
from headrace.formats.checkpoint import CheckpointTensor
from headrace.formats.gguf import GgufFile
from headrace.formats.gguf_header import Header, IncompleteHeaderError, read_header
from headrace.formats.gguf_names import shard_names
from headrace.sizes import MIB

LISTING_TIMEOUT_SECONDS = 15
PARALLEL_REQUESTS = 8
FIRST_RANGE = MIB  # enough for a later shard's header; one with a vocabulary takes up to 16 MiB

_PLAIN_NAME = re.compile(r"\w[\w-]*")  # of a commit or a blob, which become paths in the cache


class HubUnreachableError(ModelError):
    """The hub did not respond, as opposed to refusing."""


class RemoteFile(NamedTuple):
    name: str
    size: int
    blob: str  # the ETag: the SHA-256 of a large file, or git's hash of a small one


@dataclass(frozen=True)
class Revision:
    """A repository at one commit, so that a push cannot part a model's files."""

    repository: str
    commit: str
    sizes: dict[str, int]  # of every file, by name; 0 from a mirror that lists none

    def describe(self, names: Sequence[str]) -> list[RemoteFile]:
        if missing := [name for name in names if name not in self.sizes]:
            raise ModelError(f"{self.repository} lacks {', '.join(missing)}; its upload may be unfinished")
        with hub_errors(self.repository), ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            return list(pool.map(self._describe, names))

    def gguf(self, name: str) -> GgufFile:
        """Fetches the headers of the model that begins with this shard, and none of its weights."""
        with hub_errors(self.repository), ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            headers = pool.map(self._header, shard_names(name))
            return GgufFile(Path(self.repository, name), {header.metadata.path: header for header in headers})

    def tensors(self) -> dict[str, CheckpointTensor]:
        """Lists a checkpoint's tensors. Their values cannot be read."""
        with hub_errors(self.repository):
            files = huggingface_hub.get_safetensors_metadata(self.repository, revision=self.commit)
        return {
            name: CheckpointTensor(name, tensor.dtype, tuple(tensor.shape), Path(self.repository, file), 0)
            for file, contents in files.files_metadata.items()
            for name, tensor in contents.tensors.items()
        }

    @contextmanager
    def get_range(self, name: str, start: int, end: int) -> Iterator[Any]:
        """Yields the streamed response for bytes [start, end). A server without ranges sends them all."""
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with huggingface_hub.get_session().stream(
            "GET",
            self._url(name),
            headers=headers,
            follow_redirects=True,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        ) as response:
            huggingface_hub.hf_raise_for_status(response)
            yield response

    def _url(self, name: str) -> str:
        return huggingface_hub.hf_hub_url(self.repository, name, revision=self.commit)

    def _describe(self, name: str) -> RemoteFile:
        found = huggingface_hub.get_hf_file_metadata(self._url(name), timeout=constants.HF_HUB_ETAG_TIMEOUT)
        if found.size is None or not found.etag or not _PLAIN_NAME.fullmatch(found.etag):
            raise ModelError(f"the hub gives no size and hash for {name} of {self.repository}")
        return RemoteFile(name, found.size, found.etag)

    def _header(self, name: str) -> Header:
        """Fetches growing ranges until the header parses, since it does not state its own length."""
        beginning = b""
        while True:
            end = max(FIRST_RANGE, 4 * len(beginning))
            with self.get_range(name, len(beginning), end) as response:
                size = response.headers.get("Content-Range", "").partition("/")[2]
                if not size.isdecimal() or not (more := response.read()):
                    raise ModelError(
                        f"the hub does not serve parts of {name}; download {self.repository} to plan for it"
                    )
            beginning += more
            with suppress(IncompleteHeaderError):
                return read_header(Path(self.repository, name), beginning, int(size))


def latest_revision(repository: str) -> Revision:
    with hub_errors(repository):
        listing = huggingface_hub.model_info(repository, timeout=LISTING_TIMEOUT_SECONDS, files_metadata=True)
    sizes = {file.rfilename: file.size or 0 for file in listing.siblings or ()}
    escapes = any({"", ".."} & set(name.split("/")) for name in sizes)
    if escapes or not listing.sha or not _PLAIN_NAME.fullmatch(listing.sha):
        raise ModelError(f"the hub's listing of {repository} has an invalid commit or file name")
    return Revision(repository, listing.sha, sizes)


@contextmanager
def hub_errors(repository: str) -> Iterator[None]:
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
        if status >= 500 or status == 429:
            raise HubUnreachableError(f"{repository} got HTTP {status} from the hub") from error
        raise ModelError(
            f"{repository} is not a local path, and the hub answered HTTP {status} for it"
        ) from error
    except (HTTPError, errors.OfflineModeIsEnabled) as error:
        raise HubUnreachableError(
            f"the hub cannot be reached for {repository}: {_first_line(error)}"
        ) from error
    except errors.SafetensorsParsingError as error:
        raise ModelError(f"{repository} is damaged: {_first_line(error)}") from error
    except OSError as error:
        raise HeadraceError(f"cannot download {repository}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
