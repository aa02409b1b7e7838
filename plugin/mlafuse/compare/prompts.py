"""The built-in prompts, and prompts from a file."""

import json
from pathlib import Path

from mlafuse.errors import InputError

_SHORT = (
    "The lighthouse keeper opened the log and wrote:",
    "Photosynthesis turns light into chemical energy in two stages. First,",
    "def merge_sorted(left, right):\n    result = []\n",
    "Q: A train covers 240 km in 3 hours. How far does it go in 5 hours?\nA: Step 1:",
    "Dear Ms Okafor,\n\nThank you for your letter about the delayed shipment.",
    "SELECT customer_id, SUM(total) FROM orders WHERE",
    "The main causes of the French Revolution were",
    "To make a simple tomato soup, you will need",
    "Traduisez en anglais : « Il pleut depuis trois jours et la rivière monte. »\n",
    "长江是中国最长的河流。它发源于",
    '{"name": "sensor-12", "unit": "kPa", "readings": [',
    "Theorem. There are infinitely many primes.\nProof. Suppose",
    "The difference between TCP and UDP is that",
    "Once upon a time, in a village at the edge of a salt marsh,",
    "#include <stdio.h>\n\nint main(int argc, char **argv) {\n",
    "Die wichtigsten Vorteile einer Wärmepumpe sind",
    "A patient presents with fever, a stiff neck and a headache. The first step is",
    "This agreement is made between the Landlord and the Tenant, who agree that",
    "2, 3, 5, 7, 11, 13, 17, 19,",
    "Customer: My router keeps dropping the connection.\nSupport:",
    "Central banks raise interest rates when",
    "El viaje de Madrid a Sevilla en tren dura",
    "Review of the film: The first hour is slow, but",
    "#!/bin/bash\n# Delete log files that are older than a week.\n",
    "In chess, a good reason to castle early is",
    "東京から京都へ行くには、",
    "The derivative of x^3 * sin(x) is found by",
    "Minutes of the meeting\n1. Budget\n",
    "Glaciers shape valleys by",
    "Write a short poem about the first frost.\n\n",
)
_GOODS = ("rope", "lamp oil", "flour", "nails", "canvas", "salt", "tar")


def _ledger(days: int) -> str:
    """Long enough that a sparse model's indexer has to choose among the tokens."""
    entries = (
        f"Day {day}: sold {day * 37 % 89 + 2} of {_GOODS[day * 3 % 7]} for {day * 53 % 997}.\n"
        for day in range(1, days)
    )
    return f"{''.join(entries)}On day {days // 3}, the ledger says that we"


def built_in(room: int | None) -> list[str]:
    """Those that are sure to fit in `room` tokens. A token is at least a byte."""
    prompts = [*_SHORT, _ledger(days=200), _ledger(days=300)]
    return [prompt for prompt in prompts if room is None or len(prompt.encode()) < room]


def read(file: Path) -> list[str]:
    """A prompt a line. In .jsonl, or in a .json list, each is a string or has a "prompt"."""
    try:
        text = file.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from error
    except UnicodeError as error:
        raise InputError(f"{file}: save it as UTF-8: {error}") from error
    if "\0" in text:
        raise InputError(f"{file}: save it as UTF-8: it holds NUL characters, as UTF-16 does")
    lines = {f"{file}:{number}": line for number, line in enumerate(text.split("\n"), start=1)}
    entries: dict[str, object] = {place: line for place, line in lines.items() if line.strip()}
    if file.suffix.lower() == ".jsonl":
        entries = {place: _parsed(place, lines[place]) for place in entries}
    elif file.suffix.lower() == ".json":
        if not isinstance(items := _parsed(str(file), text), list):
            raise InputError(f"{file}: expected a list of prompts")
        entries = {f"{file}[{index}]": item for index, item in enumerate(items)}
    if not entries:
        raise InputError(f"{file}: it holds no prompt")
    return [_prompt(place, entry) for place, entry in entries.items()]


def _parsed(place: str, text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: not valid JSON: {error}") from error


def _prompt(place: str, entry: object) -> str:
    prompt = entry.get("prompt") if isinstance(entry, dict) else entry
    if not (isinstance(prompt, str) and prompt):
        raise InputError(f'{place}: expected a text, or an object with a text as "prompt"')
    return prompt
