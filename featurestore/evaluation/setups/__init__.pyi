from .setup import Joined as Joined
from .setup import Setup as Setup
from .setup import count_truncated as count_truncated
from .setup import side_by_side as side_by_side
from .terms import parse_setup as parse_setup
