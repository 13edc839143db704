"""Ask a model for each row's label, with no training."""

from collections.abc import Mapping, Sequence

from featurestore.errors import InputError
from featurestore.evaluation.runs.ranking import Evaluation, rank
from featurestore.evaluation.runs.run import Location, Run
from featurestore.evaluation.runs.saving import find_run
from featurestore.generative.answering import answered, answers_key
from featurestore.generative.task import NEW_TOKENS, Asking, File, PromptedModel, make_task
from featurestore.models.recipe import Precision
from featurestore.store import Store
from featurestore.store import open as open_store
from featurestore.util.arguments import public
from featurestore.util.names import split_name


@public
def zero_shot(
    store: Location,
    *models: File,
    split: str = "test",
    generate: bool = False,
    max_new_tokens: int = NEW_TOKENS,
    two_step: bool = False,
    dataset: str | None = None,
    prompt: File | None = None,
    wordings: Mapping[str, str] | None = None,
    images: Sequence[str] | None = None,
    name: str | None = None,
    weights: File | None = None,
    revision: str | None = None,
    precision: Precision | None = None,
    max_tokens: int | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    reuse: bool = False,
) -> Evaluation:
    """Ask generative models for each row's label, with no training, and save a run for each.

    Args:
        store: A store, or its location.
        *models: Presets, stored names, hub ids, or folders that hold a model or a LoRA adapter.
        split: The split to score.
        generate: Read the label from a greedy reply. By default it is the likeliest of the labels' wordings.
        max_new_tokens: The longest reply, with `generate`.
        two_step: Ask whether the evidence suffices, and then whether it supports the claim.
        dataset: The dataset's name, where the store holds several.
        prompt: A text file with a template over `{COLUMN}` and `{labels}`. By default, the paper's prompt.
        wordings: How to put each label to the model, as in `{"NEI": "not enough info"}`.
        images: The image columns to show, or `()` for none. By default a model that takes images is shown
            `evidence_image`, or else the first image column.
        name: What to call the model.
        weights: A local copy of the model's weights.
        revision: A branch, tag or commit of a hub model.
        precision: What to compute in. By default, the precision that the model embeds in.
        max_tokens: The longest prompt. By default, the model's own limit, up to 8,192.
        device: Where to run, such as `"cpu"` or `"cuda"`. By default, the best that there is.
        trust_remote_code: Run code that comes with the checkpoint.
        reuse: Return a saved run of the same model, question and rows, if there is one.

    Returns:
        The runs, ranked.

    Example:
        ```python
        [run] = featurestore.zero_shot(store, "smollm2", dataset="claims")
        print(run.scores)
        ```
    """
    store = open_store(store)
    if not models or (len(models) > 1 and (name or weights)):
        raise InputError("Name a model with --model. With --as or --weights, name only one.")
    if two_step and prompt:
        raise InputError("--two-step asks its own two questions. Leave out --prompt.")
    if max_new_tokens < 1:
        raise InputError("A reply needs a token or more. Raise --max-new-tokens.")
    asked = Asking(
        dataset=dataset,
        prompt=prompt,
        wordings=wordings,
        images=images,
        name=name,
        weights=weights,
        revision=revision,
        precision=precision,
        max_tokens=max_tokens,
        device=device,
        trust_remote_code=trust_remote_code,
    )
    new_tokens = max_new_tokens if generate else 0
    # All are checked before any is run.
    prompted_models = [make_task(store, model, asked, "evidence_image", new_tokens, two_step) for model in models]
    return rank([_run(store, prompted, split_name(split), reuse) for prompted in prompted_models]).with_warnings()


def _run(store: Store, prompted: PromptedModel, split: str, reuse: bool) -> Run:
    key = answers_key(prompted, split)
    if reuse and (run := find_run(store, key)):
        return run
    ways = ["zero-shot"]
    if prompted.question.two_step:
        ways.append("two-step")
    if prompted.new_tokens:
        ways.append("generated")
    settings = {"max_new_tokens": prompted.new_tokens} if prompted.new_tokens else {"answers": "likelihood"}
    with answered(store, prompted, split) as rows:
        return rows.save(store, kind="zero-shot", classifier=", ".join(ways), settings=settings, key=key)
