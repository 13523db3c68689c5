"""The runbook page of each cause, readable offline."""

from pathlib import Path
from typing import get_args

from trainer_agent.protocol import Cause

_HERE = Path(__file__).parent


def runbook_path(cause: str) -> str:
    """The page's place in the repository."""
    if cause not in get_args(Cause):
        raise ValueError(f"unknown cause {cause!r}; the causes are {', '.join(get_args(Cause))}")
    return f"docs/runbooks/{cause}.md"


def runbook_text(cause: str) -> str:
    """The page as Markdown, from the installed package or else from the checkout."""
    in_checkout = _HERE.parents[1] / runbook_path(cause)
    packaged = _HERE / "runbooks" / in_checkout.name
    return (packaged if packaged.exists() else in_checkout).read_text(encoding="utf-8")
