"""Meters one LLM call over HTTP:  python3 meter.py 127.0.0.1:8080 SESSION"""

import json
import sys
import urllib.error
import urllib.request
from typing import Any


def post(address: str, route: str, message: dict[str, Any]) -> Any:
    request = urllib.request.Request(f"http://{address}{route}", json.dumps(message).encode())
    try:
        with urllib.request.urlopen(request, timeout=5) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        if error.code != 429:
            raise
        return json.load(error)


def call_model() -> int:
    """Stands in for your model. Returns the tokens used."""
    return 42


def main(address: str, session: str) -> int:
    descriptor = {"entries": [{"key": "agent_session", "value": session}], "cost": 500}
    answer = post(address, "/v1/check", {"domain": "agents", "descriptors": [descriptor]})
    if not answer["allowed"]:
        print("denied: retry in", answer.get("retryAfter", "never"))
        return 1
    # With no cost, as when the model fails, settling frees the stream and keeps the estimate.
    settlement = {"reservation": answer["reservation"]}
    try:
        settlement["cost"] = call_model()
    finally:
        post(address, "/v1/settle", settlement)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
