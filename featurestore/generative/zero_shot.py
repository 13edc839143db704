"""Ask a model for each row's label, with no training."""

from typing import Unpack

from featurestore.errors import InputError
from featurestore.evaluation.runs.ranking import Evaluation, rank
from featurestore.evaluation.runs.run import Location, Run
from featurestore.evaluation.runs.saving import find_run
from featurestore.generative.answering import answered, answers_key
from featurestore.generative.task import NEW_TOKENS, Asking, File, PromptedModel, make_task
from featurestore.store import Store
from featurestore.store import open as open_store
from featurestore.util.names import split_name


def zero_shot(
    store: Location,
    *models: File,
    split: str = "test",
    generate: bool = False,
    max_new_tokens: int = NEW_TOKENS,
    two_step: bool = False,
    reuse: bool = False,
    **asked: Unpack[Asking],
) -> Evaluation:
    """A run for each model: a preset, a stored name, a hub id, or a folder with a model or a LoRA adapter.

    Labels are scored by likelihood, or with `generate` read from a greedy reply.
    By default a model that sees is shown the evidence's image.
    """
    store = open_store(store)
    if not models or (len(models) > 1 and (asked.get("name") or asked.get("weights"))):
        raise InputError("Name a model with --model. With --as or --weights, name only one.")
    if two_step and asked.get("prompt"):
        raise InputError("--two-step asks its own two questions. Leave out --prompt.")
    if max_new_tokens < 1:
        raise InputError("A reply needs a token or more. Raise --max-new-tokens.")
    tasks = [make_task(store, model, asked, "evidence_image", max_new_tokens * generate, two_step) for model in models]
    return rank([_run(store, task, split_name(split), reuse) for task in tasks]).with_warnings()


def _run(store: Store, task: PromptedModel, split: str, reuse: bool) -> Run:
    key = answers_key(task, split)
    if reuse and (run := find_run(store, key)):
        return run
    ways = ["zero-shot", *["two-step"] * task.question.two_step, *["generated"] * bool(task.new_tokens)]
    settings = {"max_new_tokens": task.new_tokens} if task.new_tokens else {"answers": "likelihood"}
    with answered(store, task, split) as rows:
        return rows.save(store, classifier=", ".join(ways), settings=settings, key=key)
