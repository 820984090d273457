"""Made-up rows for tests of the ledger."""

import json

BASE = {
    "dataset": "mill",
    "family": "wheel",
    "model": "Overshot",
    "gpu": "a GPU",
    "protocol": "made up",
    "store_detail": "in memory",
    "source": {"repo": "mill/ledger", "commit": "ab" * 20, "path": "runs.json"},
    "provenance": "transcribed",
    "date": "2026-02-28",
    "store": "ram-all",
    "offload": True,
}


def row(tokens=1000, seconds=2.0, run=None, **fields):
    source = BASE["source"] | ({"run_id": run} if run else {})
    timing = {"prompt_tokens": tokens, "prefill_tok_s": tokens / seconds, "ttft_s": seconds}
    id = "/".join(map(str, [run, tokens, seconds, *fields.values()]))
    return BASE | {"id": id, "source": source} | timing | fields


def save(path, rows):
    path.write_text("".join(json.dumps(fields) + "\n" for fields in rows))
    return path


def load(text):
    return [json.loads(line) for line in text.splitlines()]
