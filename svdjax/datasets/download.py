"""Downloads that leave either the complete file or none."""

from pathlib import Path

import pooch


def download_file(url: str, destination: Path, *, sha256: str | None) -> None:
    """Saves `url` as `destination`. A given checksum must match."""
    try:
        pooch.retrieve(url, sha256, destination.name, destination.parent, progressbar=True)
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"Could not download {url} ({error}). Download it and save it as {destination}."
        ) from error
