"""Tables of any length, and a model that takes no time, for measuring all but a network's own arithmetic."""

import random
from pathlib import Path

WIDTH = 1024
WORDS = [f"word{number}" for number in range(2000)]
LABELS = ("supported", "refuted", "unproven")
FILES_PER_FOLDER = 1000


def write_flat_model(folder: Path) -> None:
    """A Llama with no layers. Like real pooled states, its vectors have a large offset and very uneven directions."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(["<unk>", *WORDS])}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    config = transformers.LlamaConfig(vocab_size=len(WORDS) + 1, hidden_size=WIDTH, num_hidden_layers=0)
    model = transformers.LlamaModel(config).requires_grad_(False)
    directions = torch.randn(len(WORDS) + 1, WIDTH) * torch.arange(1, WIDTH + 1) ** -0.5
    directions[1:, :3] += torch.eye(3)[torch.arange(len(WORDS)) % 3]  # the label that each word leans to
    model.embed_tokens.weight.copy_(directions @ torch.randn(WIDTH, WIDTH) + 3 * torch.randn(WIDTH))
    model.save_pretrained(folder)


def write_table(path: Path, rows: int, edit_every: int = 0, photos: int = 0, seed: int = 0) -> None:
    """Distinct claims of eight words, two of which lean to the label. There is no split column."""
    rng = random.Random(seed)
    leaning = [WORDS[label::3] for label in range(3)]
    with path.open("w") as file:
        file.write("id,label,claim,claim_image\n" if photos else "id,label,claim\n")
        for row in range(rows):
            words = rng.choices(WORDS, k=6) + rng.choices(leaning[row % 3], k=2)
            words += WORDS[:1] * bool(edit_every and row % edit_every == 0)
            photo = [photo_path(row % photos)] if photos else []
            file.write(",".join([str(row), LABELS[row % 3], " ".join(words), *photo]) + "\n")


def photo_path(number: int) -> str:
    return f"photos/{number // FILES_PER_FOLDER}/{number}.jpg"


def write_photos(folder: Path, count: int) -> None:
    from PIL import Image

    rng = random.Random(0)
    for number in range(count):
        path = folder / photo_path(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.frombytes("RGB", (4, 4), rng.randbytes(48)).resize((64, 64)).save(path)
