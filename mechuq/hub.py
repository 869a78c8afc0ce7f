"""Reaching the Hugging Face hub, and saying why that failed."""

from pathlib import Path

from mechuq.errors import MechuqError

GATED = "it is gated, so accept its licence on huggingface.co and log in with `hf auth login`"


def require_model(name: str, revision: str | None = None) -> None:
    """Refuse a model that could not be loaded, without fetching its weights."""
    from huggingface_hub import hf_hub_download, is_offline_mode

    if not (Path(name) / "config.json").is_file():
        try:
            cached = Path(hf_hub_download(name, "config.json", revision=revision)).parent
            if is_offline_mode() and not any(file.suffix in (".safetensors", ".bin") for file in cached.iterdir()):
                raise FileNotFoundError(name)
        except (OSError, ValueError) as error:
            raise MechuqError(f"Cannot load the model {name!r}: {why_not(error, unreachable=True)}.") from error


def why_not(error: Exception, unreachable: bool = False) -> str:
    """Why a model did not load, as the end of a sentence."""
    from huggingface_hub import is_offline_mode
    from huggingface_hub.errors import GatedRepoError

    if any(isinstance(cause, GatedRepoError) for cause in (error, error.__cause__)):
        return GATED
    if not (unreachable or isinstance(error, OSError)):
        return str(error).strip().partition("\n")[0].split(". ")[0].rstrip(".")
    if is_offline_mode():
        return "HF_HUB_OFFLINE is set and it is neither a folder nor in the cache, so first do a --dry-run online"
    return "it is neither a folder with a checkpoint nor a model that can be reached on the hub"
