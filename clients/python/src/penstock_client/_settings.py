"""A client's settings."""

import math
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import grpc


@dataclass(frozen=True)
class RetryBudget:
    """In any span, a client makes at most `burst + per_second * seconds + per_call * calls` retries."""

    burst: float = 100
    per_second: float = 10
    per_call: float = 0.2


@dataclass(frozen=True)
class Tls:
    """PEM files. Without `ca_file`, gRPC's own roots are trusted."""

    ca_file: str | PathLike[str] | None = None
    cert_file: str | PathLike[str] | None = None
    key_file: str | PathLike[str] | None = None
    server_name: str | None = None

    def _credentials(self) -> grpc.ChannelCredentials:
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("give both cert_file and key_file, or neither")
        files = (self.ca_file, self.key_file, self.cert_file)
        return grpc.ssl_channel_credentials(
            *(Path(own).read_bytes() if own else None for own in files)
        )


def check_seconds(name: str, seconds: float) -> None:
    if not 0 < seconds < math.inf:
        raise ValueError(f"{name} must be some seconds above 0, not {seconds!r}")


def call_metadata(token: str | None) -> tuple[tuple[str, str], ...]:
    if token is None:
        return ()
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("a token must be one line of ASCII text")
    return (("authorization", f"Bearer {token}"),)


def channel_options(tls: Tls | None) -> list[tuple[str, str | int]]:
    options: list[tuple[str, str | int]] = [
        # A service config could make gRPC send a check twice.
        ("grpc.service_config_disable_resolution", 1),
        # Left alone, gRPC would stay away from a replica that is back for up to two minutes.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # Or a connection to a host that has vanished would be kept for many minutes.
        ("grpc.keepalive_time_ms", 10_000),
        ("grpc.keepalive_timeout_ms", 2000),
        # Without this, gRPC waits a minute for a ping's answer, whatever the line above says.
        ("grpc.http2.ping_timeout_ms", 2000),
        # Or it skips any ping that falls due between two attempts.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
    ]
    if tls and tls.server_name:
        options.append(("grpc.ssl_target_name_override", tls.server_name))
    return options
