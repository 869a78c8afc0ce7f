"""Reaching a checkpoint, in a folder or on the Hugging Face hub, and saying why that failed."""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from mechuq.errors import MechuqError

_NO_TOKENIZER = "its tokenizer's files are missing, so save the tokenizer beside the weights"
_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"


class Source(NamedTuple):
    """A hub name or a folder."""

    name: str
    revision: str | None = None


def is_checkpoint(folder: Path) -> bool:
    """Whether a folder holds a model, or an adapter for one."""
    return (folder / _CONFIG).is_file() or (folder / _ADAPTER_CONFIG).is_file()


def base_of(source: Source) -> Source:
    """The model that an adapter was trained on. Any other checkpoint is its own base."""
    if (file := _optional_file(source, _ADAPTER_CONFIG)) is None:
        return source
    if not find_spec("peft"):  # transformers would load a model that lies beside the adapter without it
        raise ValueError("it is an adapter, which needs `pip install peft`")
    adapter = json.loads(file.read_text(encoding="utf-8"))
    if (Path(source.name) / _CONFIG).is_file():
        return source
    if not (name := adapter.get("base_model_name_or_path")):
        raise ValueError(f"its {_ADAPTER_CONFIG} names no base_model_name_or_path")
    return Source(name, adapter.get("revision"))


def has_tokenizer(source: Source) -> bool:
    return any(_optional_file(source, name) for name in ("tokenizer_config.json", "tokenizer.json"))


def _optional_file(source: Source, name: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    if Path(source.name).is_dir():
        file = Path(source.name, name)
        return file if file.is_file() else None
    try:
        return Path(hf_hub_download(source.name, name, revision=source.revision))
    except EntryNotFoundError:  # also offline, for a file that is not cached
        return None


def require_model(name: str, revision: str | None = None) -> None:
    """Refuse a model that could not be loaded, without fetching its weights."""
    from huggingface_hub import hf_hub_download, is_offline_mode

    source = Source(str(Path(name).expanduser()) if name.startswith("~") else name, revision)
    with blaming_model(source):
        base = base_of(source)
    if not is_checkpoint(Path(base.name)):
        with blaming_model(source, base):
            cached = Path(hf_hub_download(base.name, _CONFIG, revision=base.revision)).parent
            if is_offline_mode() and not any(file.suffix in (".safetensors", ".bin") for file in cached.iterdir()):
                raise FileNotFoundError(base.name)


def load_tokenizer(source: Source, **options: Any) -> Any:
    """Within `blaming`. `options` are those of `from_pretrained`."""
    from transformers import AutoTokenizer

    try:
        return require_vocabulary(AutoTokenizer.from_pretrained(source.name, revision=source.revision, **options))
    except ValueError as error:
        if isinstance(error, MechuqError) or has_tokenizer(source):
            raise
        raise ValueError(_NO_TOKENIZER) from error


def require_vocabulary(tokenizer: Any) -> Any:
    """Where a tokenizer's files are missing, transformers makes one that has little but its special tokens."""
    ordinary = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys() - {*tokenizer.all_special_tokens}
    if not any(character.isalnum() for token in ordinary for character in token):
        raise MechuqError(f"The model {tokenizer.name_or_path!r} cannot read text: {_NO_TOKENIZER}.")
    return tokenizer


def blaming_model(source: Source, base: Source | None = None) -> Any:
    whose = f"{base.name!r}, the base of the adapter " if base and base != source else ""
    return blaming(f"Cannot load the model {whose}{source.name!r}", base or source)


@contextmanager
def blaming(lead: str, source: Source) -> Iterator[None]:
    """Give a failure of loading as one sentence, which starts with `lead`."""
    try:
        yield
    except MechuqError:
        raise
    except Exception as error:
        if reason := _why_download_failed(error) or _why_loading_failed(error, source):
            raise MechuqError(f"{lead}: {reason}.") from error
        raise


def _why_loading_failed(error: Exception, source: Source) -> str | None:
    """The end of a sentence, or None for an error that is a bug."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url
    from safetensors import SafetensorError

    if isinstance(error, ImportError):
        return f"it needs a library that is missing or too old ({' '.join(str(error).split())[:300].rstrip('.')})"
    if not isinstance(error, OSError | ValueError | SafetensorError):
        return None
    is_on_hub = isinstance(error, OSError | errors.HFValidationError) and not is_checkpoint(Path(source.name))
    if is_on_hub and constants.is_offline_mode():
        return "HF_HUB_OFFLINE is set and it is neither a folder nor in the cache, so first do a --dry-run online"
    if is_on_hub and (Path(source.name).is_dir() or _caused_by(error, _not_found())):
        return "it is neither a folder with a checkpoint nor a model that can be reached on the hub"
    if is_on_hub:  # transformers takes weights that the hub will not give just now for missing ones
        try:
            get_hf_file_metadata(hf_hub_url(source.name, "model.safetensors", revision=source.revision))
        except Exception as refusal:
            if reason := _why_download_failed(refusal):
                return reason
    return str(error).strip().partition("\n")[0].split(". ")[0].rstrip(".")


def _why_download_failed(error: BaseException) -> str | None:
    from huggingface_hub import constants, errors

    for cause in _causes(error):
        status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else 0
        if isinstance(cause, errors.GatedRepoError):
            return "it is gated, so accept its licence on huggingface.co and log in with `hf auth login`"
        if isinstance(cause, errors.RevisionNotFoundError):
            return "the hub has no such revision of it"
        if status == 429:
            return "the hub is limiting your requests (429), so wait some minutes, or log in with `hf auth login`"
        if status >= 500:
            return f"the hub failed ({status}), so try again later"
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            cache = constants.HF_HUB_CACHE
            return f"the disk is full, so free some space for {cache}, or point HF_HOME at another disk"
        if isinstance(cause, OSError) and cause.errno in (errno.EACCES, errno.EROFS):
            return f"{cause.filename} may not be used ({cause.strerror})"
    if _caused_by(error, errors.HTTPError) and not _caused_by(error, (errors.HfHubHTTPError, *_not_found())):
        return "its download was cut off, so try again"
    return None


def _not_found() -> tuple[type[Exception], ...]:
    from huggingface_hub import errors

    return errors.RepositoryNotFoundError, errors.LocalEntryNotFoundError, errors.HFValidationError


def _caused_by(error: BaseException, kinds: Any) -> bool:
    return any(isinstance(cause, kinds) for cause in _causes(error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """transformers and the hub's client wrap the cause in errors of their own."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
