"""Where the examples are, and an environment in which they reach no real service."""

import os
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
OFFLINE = {k: v for k, v in os.environ.items() if not k.startswith(("OPENAI_", "COORDINATOR_"))}
