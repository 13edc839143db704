"""The column names and file endings that people commonly use."""

import re

# For each role: names that decide it, in order of preference, then names that may mean something else.
SURE = {
    "id": ("id", "uid", "uuid", "guid", "row_id", "sample_id", "example_id"),
    "split": ("split",),
    "label": ("label", "labels", "gold_label", "cleaned_truthfulness"),
    "group": ("group", "group_id"),
}
LIKELY = {
    "id": (),
    "split": ("set", "subset", "partition"),
    "label": ("class", "class_name", "category", "target", "verdict", "truthfulness", "veracity", "sentiment"),
    "group": (),
}
# Where no column is named as a label, one of these is, if it holds decimals.
SCORES = ("score", "similarity_score", "relatedness_score")
TEXT = {"text", "claim", "evidence", "caption", "sentence", "title", "question", "premise", "hypothesis", "document"}
IMAGE = re.compile(r"(^|[_.-])(image|img|photo|picture|thumbnail)s?([_.-]?(\d+|path|url|file|name|file_?name))?$")
KNOWN = {*TEXT, "image", "claim_image", "evidence_image"}.union(*SURE.values(), *LIKELY.values())

# Columns that state or explain the label: embedding one would hand a classifier the answer.
LEAKING = re.compile(
    r"(^|[_.-])(labels?\d*|verdict|ruling|truthfulness|veracity|justification|explanation|rationale)($|[_.-])"
    rf"|^(origin|rating|{'|'.join(LIKELY['label'])})$"
)
CLUTTER = (".", "__MACOSX", "Thumbs.db", "desktop.ini")  # how the names of files that nobody meant start
# Pillow can't decode HEIC. It is here so that such a column counts as images, whose rows are skipped with the reason.
IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".avif", ".heic", ".ppm", ".pgm", ".jp2"),
)
