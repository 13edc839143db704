"""A model as a store knows it: what was stored, changed only by the options that were given."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from featurestore.errors import InputError, ModelError
from featurestore.models import families
from featurestore.models.checkpoint import Checkpoint, resolve_source
from featurestore.models.families.detection import describe
from featurestore.models.networks.adapters import CONFIG, TRAINING, adapter_identity, is_adapter
from featurestore.models.presets import Preset, presets
from featurestore.models.prompts.template import check_template
from featurestore.models.recipe import MOST_TOKENS, PRECISIONS, SCHEMES, Recipe
from featurestore.models.traits import Traits
from featurestore.store.features.faults import BARE, may_treat_prompt_apart, treats_prompt_apart

if TYPE_CHECKING:
    from featurestore.models.base import Model


@dataclass(frozen=True)
class ModelOptions:
    """What a user asks of a model. None keeps what the store has, or else takes the default."""

    weights: str | Path | None = None
    revision: str | None = None
    precision: str | None = None
    prompt: str | None = None
    max_tokens: int | None = None
    trust_remote_code: bool = False  # never stored, since a stranger's store must not be able to run code
    long: str | None = None


@dataclass(frozen=True)
class ModelSettings:
    """A model's name, the place of its files, its recipe and its traits, as the store keeps them."""

    name: str
    origin: str  # what the user first named: a preset, a hub id or a folder
    source: str  # where its files are
    recipe: Recipe
    traits: Traits
    inputs: list[str] = field(default_factory=list)
    adapter: str | None = None  # the folder of a LoRA adapter over `source`

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ModelSettings":
        return replace(cls(**stored), recipe=Recipe(**stored["recipe"]), traits=Traits.from_json(stored["traits"]))

    def checkpoint(self, trust_remote_code: bool = False) -> Checkpoint:
        """The model's files, at the commit that the recipe pins."""
        commit = self.recipe.weights.partition("@")[2]
        if commit and not commit.isalnum():  # it becomes part of a path, and the store may be a stranger's
            raise ModelError(f"The stored recipe of {self.name} names no commit. Pin one with --revision.")
        return Checkpoint(self.source, commit or None, trust_remote_code, self.adapter)

    def open(self, trust_remote_code: bool = False) -> "Model":
        """The model, ready to prepare rows. Its weights wait for `load`."""
        checkpoint = self.checkpoint(trust_remote_code)
        family = families.family_class(self.recipe.family, checkpoint)
        if checkpoint.is_local and checkpoint.identity() != self.recipe.weights:
            raise ModelError(f"The files in {self.source} are not those of {self.name}'s recipe. Materialize it again.")
        if (self.adapter and adapter_identity(self.adapter)) != self.recipe.adapter:
            raise ModelError(
                f"The files in {self.adapter} are not those of {self.name}'s recipe. Materialize it again."
            )
        if families.family_spec(self.recipe.family).code_version != self.recipe.code_version:
            raise ModelError(f"This release computes {self.name} differently. Materialize it again.")
        with families.explained(checkpoint):
            return family(checkpoint, self.recipe)


def resolve_settings(
    name: str,
    preset: Preset,
    stored: ModelSettings | None,
    options: ModelOptions,
    device: str | None = None,
    rehash: bool = False,
) -> ModelSettings:
    """The settings to compute with. With nothing new to look at, this touches neither torch nor the network."""
    origin = preset.name or resolve_source(preset.source)
    same_model = stored is not None and stored.origin == origin
    source, adapter_folder = _places(preset, stored if same_model else None, options)
    adapter = adapter_identity(adapter_folder, rehash) if adapter_folder else None
    revision = options.revision
    same_adapter = stored is not None and same_model and stored.recipe.adapter == adapter
    if adapter_folder and not same_adapter:
        # New adapter files name their own base, unless the user has just named one.
        replaced = stored and stored.adapter and source == stored.source and not _is_base(options.weights)
        preset, revision = _adapted(preset, adapter_folder, adapter_folder if replaced else source, revision)
        source = preset.source

    checkpoint = Checkpoint(source, revision, options.trust_remote_code)
    if options.revision and checkpoint.is_local:
        raise InputError(f"--revision is for hub models, and {source} is a folder. Leave it out.")
    pinned = stored and stored.source == source and not (checkpoint.is_local or revision)
    weights = stored.recipe.weights if stored and pinned else checkpoint.identity(rehash)
    differs = stored and (weights, adapter) != (stored.recipe.weights, stored.recipe.adapter)
    if stored and differs and not (options.weights or same_model):
        raise InputError(f"The name {name!r} already stands for {stored.origin}. Store this model with --as NAME.")

    if stored and weights == stored.recipe.weights:
        family = stored.recipe.family
        traits = stored.traits
    else:
        _check_kind(preset, checkpoint)
        family, traits = describe(checkpoint, preset.images_only or _was_images_only(stored))
    kept = stored.recipe if stored and stored.recipe.family == family else None
    base = kept or _first_recipe(preset, traits, options, device)
    precision = options.precision or _runnable(base.precision, traits)
    recipe = replace(
        base,
        family=family,
        revision=families.family_spec(family).code_version,
        weights=weights,
        adapter=adapter,
        template=base.template if options.prompt is None else options.prompt,
        max_tokens=base.max_tokens if options.max_tokens is None else options.max_tokens,
        precision=precision,
        quantization=traits.quantization or SCHEMES.get(precision),
        unquantized=traits.unquantized if precision in SCHEMES and not traits.quantization else [],
    )
    if set(traits.towers) != {"image"}:
        recipe = recipe.with_long(options.long)
    _check(recipe, traits)
    inputs = stored.inputs if stored else preset.inputs
    settings = ModelSettings(name, origin, source, recipe, traits, inputs, adapter_folder)
    # A stored recipe with no prompt of its own means the pipeline's default, and stays as it is.
    if kept and options.prompt is None and recipe.template == BARE:
        return settings
    return _with_pipeline_prompt(settings)


def _with_pipeline_prompt(settings: ModelSettings) -> ModelSettings:
    """Mark the recipe if a sentence pipeline treats its prompt apart, which release 0.1 didn't follow."""
    recipe = settings.recipe.to_json()
    may_matter = "sentence" in settings.traits.poolings and may_treat_prompt_apart(recipe)
    matters = may_matter and treats_prompt_apart(recipe, settings.checkpoint().folder)
    return replace(settings, recipe=replace(settings.recipe, pipeline_prompt=matters or None))


def _places(preset: Preset, stored: ModelSettings | None, options: ModelOptions) -> tuple[str, str | None]:
    """Where the weights are, and the adapter if there is one. --weights moves whichever of the two it is."""
    source, adapter = (stored.source, stored.adapter) if stored else (resolve_source(preset.source), None)
    if is_adapter(source):
        adapter = source
    given = resolve_source(str(options.weights)) if options.weights else source
    return (source, given) if is_adapter(given) else (given, adapter)


def _is_base(weights: str | Path | None) -> bool:
    """Whether --weights names a whole model, and not an adapter."""
    return bool(weights) and not is_adapter(resolve_source(str(weights)))


def _adapted(preset: Preset, folder: str, source: str, revision: str | None) -> tuple[Preset, str | None]:
    """A new adapter's base, with the defaults of that base's preset and the precision that it was trained in."""
    adapter = Checkpoint(folder)
    config = adapter.json(CONFIG)
    named = resolve_source(config.get("base_model_name_or_path") or folder)
    if is_adapter(source):
        source = named
    if is_adapter(source):
        raise ModelError(f"The adapter {folder} doesn't say which model it adapts. Name that with --weights.")
    usual = preset if preset.name else next((each for each in presets().values() if each.source == source), preset)
    precision = adapter.json(TRAINING).get("precision") or usual.precision
    pinned = config.get("revision") if source == named and not Path(source).is_absolute() else None
    return replace(usual, source=source, precision=precision), revision or pinned


def _check_kind(preset: Preset, checkpoint: Checkpoint) -> None:
    """Refuse weights of another model type, whose scores would be reported under this preset's name."""
    found = checkpoint.json("config.json").get("model_type", "")
    if preset.model_type and found and found.removesuffix("_vision_model") != preset.model_type:
        raise InputError(
            f"{preset.name} is a {preset.model_type} model, but {checkpoint.source} holds a {found} one. "
            "Check --weights, or give that folder to --model."
        )


def _was_images_only(stored: ModelSettings | None) -> bool:
    return stored is not None and stored.recipe.family == "clip_vision"


def _runnable(precision: str, traits: Traits) -> str:
    """This precision, or the default of weights that were saved quantized and can't run in it."""
    return precision if precision in (traits.precisions or [precision]) else traits.precisions[0]


def _first_recipe(preset: Preset, traits: Traits, options: ModelOptions, device: str | None) -> Recipe:
    """The defaults for a model that the store doesn't know. The caller fills in its family and weights."""
    from featurestore.models.precision import native_precision

    return Recipe(
        family="",
        revision=0,
        weights="",
        template=preset.template or traits.template,
        precision=options.precision or preset.precision or traits.precision or native_precision(device),
        max_tokens=preset.max_tokens or min(traits.max_tokens or traits.token_limit, MOST_TOKENS),
        image=traits.image | preset.image,
        lowercase=preset.lowercase or None,
    )


def _check(recipe: Recipe, traits: Traits) -> None:
    """Refuse a recipe that the model can't run."""
    if recipe.precision not in PRECISIONS:
        raise InputError(f"Unknown precision {recipe.precision!r}. Choose from: {', '.join(PRECISIONS)}.")
    if recipe.precision != _runnable(recipe.precision, traits):
        choices = ", ".join(traits.precisions)
        raise InputError(f"These weights are already quantized ({traits.quantization}). Give --precision {choices}.")
    if recipe.adapter and recipe.precision in ("int8", "fp8"):
        raise InputError(f"An adapter can't run over {recipe.precision} layers. Use --precision nf4 or bf16.")
    if recipe.adapter and (recipe.family == "any_sentence" or "GPTQ" in (recipe.quantization or "")):
        raise InputError("This base model takes no adapter. Merge the two with merge_and_unload(), and save that.")
    if recipe.lowercase and (recipe.family in ("any_sentence", "qwen") or "text" not in traits.towers):
        raise InputError("This model's texts can't be lowercased. Remove `lowercase` from the preset.")
    if recipe.long and recipe.family == "any_sentence":
        raise InputError("This model's own pipeline tokenizes its texts, so they have no windows. Use --long 'cut'.")
    limit = min(traits.token_limit, MOST_TOKENS)
    if not 1 <= recipe.max_tokens <= limit:
        raise InputError(f"This model takes 1 to {limit:,} tokens. Give --max-tokens a number in that range.")
    check_template(recipe.template, takes_images="joint" in traits.towers)
