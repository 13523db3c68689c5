"""A reward function for the examples: is the last number in the response the problem's answer?"""

import re
from decimal import Decimal
from typing import Any

NUMBER = re.compile(r"(?:(?<![\d)])-)?\d+(?:,\d{3})*(?:\.\d+)?")


def last_number(response: str, problem: dict[str, Any]) -> float | None:
    """`problem` is a row of the prompt file. The last number of its answer counts, so worked solutions will do."""
    given, wanted = (NUMBER.findall(str(text)) for text in (response, problem["answer"]))
    if not wanted:
        return None
    return float(bool(given) and Decimal(given[-1].replace(",", "")) == Decimal(wanted[-1].replace(",", "")))
