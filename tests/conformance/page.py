"""docs/conformance.md, from the outcomes."""

from collections import Counter, defaultdict

import transformers

TABLES = {"refused": "Message", "crashed": "Error", "differs": "Difference", "not buildable": "What stops the tool"}
LONGEST_NOTE = 140
INTRODUCTION = """\
# Conformance

<!-- Written by `make conformance`. Edit tests/conformance/page.py instead. -->

Each text, image and vision-language architecture in the auto mappings of transformers {version} is built as a tiny
random checkpoint and run through `materialize`, in fp32 on a CPU. Of the {buildable} that could be built,
**{match} ({share:.1%}) match** plain transformers.

| Outcome | Architectures | Meaning |
|---|---|---|
| Match | {match} | Every view of every row is within 1e-4, relative, of plain transformers on that row alone |
| Refused | {refused} | One sentence says why: it is random, has no states, or needs more than a row holds |
| Crashed | {crashed} | Any other error |
| Differs | {differs} | A vector, a skipped row or the length limit is not that of plain transformers |
| Not buildable | {not_buildable} | This tool makes no tiny checkpoint that transformers runs, so these are untested |

{other} further types are for speech, video, time series and the like, and are left out.

## Method

```bash
make conformance                        # the types that are new, or that failed last time
make conformance ARGS="llama dinov2"    # these again
make conformance ARGS="--all --jobs 4"
```

- The rows are a text of one letter, ordinary ones, one past the length limit, one with odd characters, and wide,
  tall and 3 × 3 images. The views are `mean`, `cls`, `last`, and, where they apply, `mean-l1`, `patches`
  and `projected`.
- A checkpoint is saved with the head that it is usually published with. Its config is shrunk by one rule, and
  `tests/conformance/adjustments.toml` has what that rule can't know.
- The tokenizer and the chat format are the tool's own, so a published checkpoint's are not checked.
- Of an encoder-decoder, the encoder's states are compared. Of a model that gives masks, depth or text for an image,
  those of its image encoder are.
- `make test` runs a sample.
"""


def page(outcomes):
    counts = Counter(outcome.status for outcome in outcomes.values())
    numbers = {status.replace(" ", "_"): counts[status] for status in (*TABLES, "match", "other")}
    buildable = len(outcomes) - counts["other"] - counts["not buildable"]
    share = counts["match"] / buildable
    sections = [INTRODUCTION.format(version=transformers.__version__, buildable=buildable, share=share, **numbers)]
    matching = {name: outcome for name, outcome in outcomes.items() if outcome.status == "match"}
    sections.append(_table("Match", "Takes", _grouped(matching, lambda outcome: outcome.takes)))
    remarked = {name: outcome for name, outcome in matching.items() if outcome.note}
    sections.append(_table("Match, with a limit", "Limit", _grouped(remarked, lambda outcome: outcome.note)))
    for status, heading in TABLES.items():
        own = {name: outcome for name, outcome in outcomes.items() if outcome.status == status}
        if own:
            sections.append(_table(status.capitalize(), heading, _grouped(own, _quoted)))
    return "\n".join(sections)


def _quoted(outcome):
    note = " ".join(outcome.note.replace("`", "").replace("|", "/").split())
    return f"`{note[:LONGEST_NOTE]}{'…' if len(note) > LONGEST_NOTE else ''}`"


def _grouped(outcomes, key):
    groups = defaultdict(list)
    for name, outcome in outcomes.items():
        groups[key(outcome)].append(name)
    return groups


def _table(title, heading, groups):
    rows = [f"| {key} | {', '.join(names)} |\n" for key, names in groups.items()]
    return f"## {title}\n\n| {heading} | `model_type` |\n|---|---|\n{''.join(rows)}"
