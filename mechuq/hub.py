"""Reaching a checkpoint, in a folder or on the Hugging Face hub, and saying why that failed."""

import errno
import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from mechuq.errors import MechuqError

GATED = "it is gated, so accept its licence on huggingface.co and log in with `hf auth login`"
NO_TOKENIZER = "its tokenizer's files are missing, so save the tokenizer beside the weights"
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


def require_vocabulary(tokenizer: Any) -> Any:
    """Where a tokenizer's files are missing, transformers makes one that has little but its special tokens."""
    ordinary = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys() - {*tokenizer.all_special_tokens}
    if not any(character.isalnum() for token in ordinary for character in token):
        raise MechuqError(f"The model {tokenizer.name_or_path!r} cannot read text: {NO_TOKENIZER}.")
    return tokenizer


def blaming_model(source: Source, base: Source | None = None) -> Any:
    whose = f"{base.name!r}, the base of the adapter " if base and base != source else ""
    return blaming(f"Cannot load the model {whose}{source.name!r}", base or source)


@contextmanager
def blaming(lead: str, source: Source) -> Iterator[None]:
    """Give a failure of loading as one sentence, which starts with `lead`."""
    from safetensors import SafetensorError

    try:
        yield
    except MechuqError:
        raise
    except Exception as error:
        if isinstance(error, OSError | ValueError | ImportError | SafetensorError) or _why_download_failed(error):
            raise MechuqError(f"{lead}: {_hidden_cause(error, source) or why_not(error)}.") from error
        raise


def _hidden_cause(error: Exception, source: Source) -> str | None:
    """transformers takes weights that the hub will not give just now for missing ones, so the hub is asked again."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if "does not appear to have" in str(error) and not Path(source.name).is_dir():
        try:
            get_hf_file_metadata(hf_hub_url(source.name, "model.safetensors", revision=source.revision))
        except Exception as refusal:
            return _why_download_failed(refusal)
    return None


def why_not(error: Exception) -> str:
    """Why a model did not load, as the end of a sentence."""
    from huggingface_hub import is_offline_mode
    from huggingface_hub.errors import HFValidationError

    said = " ".join(str(error).split())
    if reason := _why_download_failed(error):
        return reason
    if isinstance(error, ImportError):
        return f"it needs a library that is missing or too old ({said[:300].rstrip('.')})"
    if "instantiate the backend tokenizer" in said:
        return NO_TOKENIZER
    if "no file named" in said or ("does not appear to have" in said and not is_offline_mode()):
        return "a file of its weights is missing"
    if not isinstance(error, OSError | HFValidationError) or "not a valid JSON file" in said:
        return str(error).strip().partition("\n")[0].split(". ")[0].rstrip(".")
    if is_offline_mode():
        return "HF_HUB_OFFLINE is set and it is neither a folder nor in the cache, so first do a --dry-run online"
    return "it is neither a folder with a checkpoint nor a model that can be reached on the hub"


def _why_download_failed(error: BaseException) -> str | None:
    """transformers and the hub's client wrap the cause in errors of their own."""
    from huggingface_hub import constants
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    status = getattr(getattr(error, "response", None), "status_code", 0)
    if isinstance(error, GatedRepoError):
        return GATED
    if isinstance(error, RevisionNotFoundError):
        return "the hub has no such revision of it"
    if status == 429:
        return "the hub is limiting your requests (429), so wait some minutes, or log in with `hf auth login`"
    if status >= 500:
        return f"the hub failed ({status}), so try again later"
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in str(error):
        return f"the disk is full, so free some space for {constants.HF_HUB_CACHE}, or point HF_HOME at another disk"
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
        return f"{error.filename} may not be used ({error.strerror})"
    # By name, since the client's HTTP library differs between its versions.
    if type(error).__name__ in ("RemoteProtocolError", "ReadError", "ReadTimeout") or "Consistency check" in str(error):
        return "its download was cut off, so try again"
    cause = error.__cause__ or error.__context__
    return _why_download_failed(cause) if cause else None
