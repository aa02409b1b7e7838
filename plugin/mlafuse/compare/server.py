"""A client for one server's OpenAI-compatible completions API."""

import contextlib
import http.client
import json
import math
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlafuse.errors import InputError
from mlafuse.model.fields import excerpt

KEY_VARIABLE = "MLAFUSE_API_KEY"
_TOP_TOKENS = 5  # the most that OpenAI's API allows
_IMPOSSIBLE = -9999.0  # what the API gives for a probability of 0


class Step(NamedTuple):
    """A generated token, and the log-probabilities of the likeliest tokens in its place."""

    token: str
    top: dict[str, float]


@dataclass
class Answer:
    """One prompt's greedy continuation. `arrivals_s` has each step's time since the request."""

    steps: list[Step] = field(default_factory=list)
    arrivals_s: list[float] = field(default_factory=list)


class Server:
    """Every failure is an InputError that names the server's role, and never the key."""

    def __init__(self, role: str, url: str, *, key: str, timeout_s: float) -> None:
        if "@" in url:
            raise InputError(f"the {role} URL holds a password; put the key in {KEY_VARIABLE}")
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} has a character that an HTTP header cannot hold")
        self.role, self._key, self._timeout_s = role, key, timeout_s
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        if not self.url.startswith(("http://", "https://")):
            raise self.error("is no http or https address")

    def error(self, cause: str) -> InputError:
        """The error for something that this server did. Its own words may repeat the key."""
        cause = cause.replace(self._key, "[key]") if self._key else cause
        return InputError(f"the {self.role} server at {self.url} {excerpt(cause, length=400)}")

    def models(self) -> dict[str, int | None]:
        """The name of each served model, with its context length if the server gives one."""
        with self._asking("models") as response:
            cards = json.load(response)["data"]
            return {str(card["id"]): int(card.get("max_model_len") or 0) or None for card in cards}

    def complete(self, model: str, prompts: Sequence[str], tokens: int) -> list[Answer]:
        """Continue the prompts in one request, so that they decode as one batch."""
        body = {
            "model": model,
            "prompt": list(prompts),
            "max_tokens": tokens,
            "temperature": 0,
            "logprobs": _TOP_TOKENS,
            "stream": True,
            "ignore_eos": True,
            # Keys that an earlier request left in the prefix cache would hide a fault in prefill.
            "cache_salt": uuid.uuid4().hex,
        }
        answers, sent = [Answer() for _ in prompts], time.perf_counter()
        with self._asking("completions", body) as response:
            for choice in self._choices(response):
                answer, steps = answers[choice["index"]], _steps(choice["logprobs"])
                answer.steps += steps
                answer.arrivals_s += [time.perf_counter() - sent] * len(steps)
        if (fewest := min(len(answer.steps) for answer in answers)) < tokens:
            raise self.error(f"gave log-probabilities for {fewest} of a prompt's {tokens} tokens")
        return answers

    def _choices(self, response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
        """Read a stream of server-sent events."""
        for line in response:
            if line.startswith(b"data:") and b"[DONE]" not in line[:12]:
                event = json.loads(line.removeprefix(b"data:"))
                if "error" in event:
                    raise self.error(f"failed while it answered: {json.dumps(event['error'])}")
                yield from event["choices"]

    @contextlib.contextmanager
    def _asking(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        try:
            request = urllib.request.Request(
                f"{self.url}/v1/{path}",
                data=json.dumps(body).encode() if body else None,
                headers={"Content-Type": "application/json"},
            )
            if self._key:  # A redirection must not carry it to another host.
                request.add_unredirected_header("Authorization", f"Bearer {self._key}")
            with urllib.request.urlopen(request, timeout=self._timeout_s) as response:
                yield response
        except InputError:
            raise
        except urllib.error.HTTPError as error:
            said = " ".join(error.read().decode(errors="replace").split())
            advice = f" (check {KEY_VARIABLE})" if error.code in (401, 403) else ""
            raise self.error(f"refused /v1/{path} with HTTP {error.code}{advice}: {said}") from None
        except TimeoutError:
            raise self.error(f"was silent for {self._timeout_s:g} s; see --timeout") from None
        except (OSError, http.client.HTTPException) as error:
            raise self.error(f"cannot be reached: {getattr(error, 'reason', error)}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise self.error(f"did not answer /v1/{path} in OpenAI's format ({cause})") from None


def _steps(logprobs: dict[str, Any] | None) -> list[Step]:
    if not logprobs:
        return []
    places = zip(
        logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True
    )
    return [
        Step(token, {name: _finite(value) for name, value in (top | {token: own}).items()})
        for token, own, top in places
    ]


def _finite(value: float | None) -> float:
    """A NaN, which JSON may spell as null, has to count as a difference."""
    return max(value, _IMPOSSIBLE) if value is not None and math.isfinite(value) else _IMPOSSIBLE
