import os
from collections.abc import Sequence
from typing import Any, final

__all__ = ["Verdict", "Verifier"]

@final
class Verifier:
    """A relying party's settings. It never changes, and any number of threads may share it.

    Each expectation is a flag of `nestedsgx verify`, with `_` for `-`, such as `mrenclave` or
    `allow_simulated`. Every quote is refused until `measurement`, `id_key` or `author_key` names
    the firmware. An unknown name or a bad value raises `ValueError`, and `None` `TypeError`.
    """

    def __new__(
        cls,
        *,
        settings: os.PathLike[str] | str | None = None,
        certs: Sequence[bytes | os.PathLike[str] | str] = ...,
        at: int | None = None,
        fetch_into: os.PathLike[str] | str | None = None,
        kds_url: str | None = None,
        **expectations: bool | int | str | bytes | Sequence[str | bytes],
    ) -> Verifier:
        """`settings` is a TOML file of expectations. `certs` holds certificates and revocation
        lists, or names their files and folders. `at` is the time to verify at, in Unix seconds.
        With `fetch_into`, what is missing is downloaded from AMD or `kds_url` into that folder.
        """

    def verify(self, evidence: bytes | str) -> Verdict:
        """Judges a quote, a report or an RA-TLS certificate, in any form that the command takes."""

    def verify_server(self, address: str, timeout: float = 10.0) -> Verdict:
        """Judges the RA-TLS server at `HOST:PORT`. It raises `OSError` if it cannot connect."""

@final
class Verdict:
    """The result of a verification. It is true only if the evidence is verified."""

    @property
    def verified(self) -> bool: ...
    @property
    def cause(self) -> str | None:
        """The name of the cause of a refusal, such as `expired`."""

    @property
    def report_data(self) -> bytes | None:
        """The 64 bytes of report data (the enclave's, in a quote), or `None` unless verified."""

    def to_dict(self) -> dict[str, Any]:
        """What `nestedsgx verify --json` prints. `str()` gives what it prints otherwise."""

    def __bool__(self) -> bool: ...
