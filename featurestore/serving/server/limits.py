"""What the server refuses. docs/serving.md states each limit."""

BODY_BYTES = 32 * 2**20
BODY_SECONDS = 30  # for a body to arrive
ROWS = 2048  # in one request, as OpenAI's embeddings take
TEXT_CHARACTERS = 1_000_000
IMAGE_PIXELS = 50_000_000
ASPECT_RATIO = 500  # a processor that enlarges the shorter side would make a thinner image huge
HITS = 1000

# Past these, more work is turned away at once.
QUEUED_ROWS = 4096
QUEUED_BYTES = 256 * 2**20
