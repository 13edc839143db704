"""What is refused. Each limit is far above real use, and keeps a bad file from taking all memory."""

CELL_CHARACTERS = 10_000_000
LINE_CHARACTERS = 100_000_000
ID_CHARACTERS = 500
LABEL_CHARACTERS = 200
LABEL_CELL_CHARACTERS = 20_000  # a cell of several labels
COLUMNS = 10_000
JSON_DEPTH = 100
# A .json or .xlsx file is parsed whole; an .xlsx file counts as unpacked.
DOCUMENT_BYTES = 500_000_000
UNPACKED_RATIO = 100  # an archive's tables may be this many times its size, or DOCUMENT_BYTES if that is more
SHEET_CELLS = 30_000_000
IMAGE_PIXELS = 150_000_000
IMAGE_BYTES = 500_000_000
DOWNLOAD_BYTES = 50_000_000
DOWNLOAD_SECONDS = 60
