"""Numbers and names as people read them."""

import math


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if 1000 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    # Ratios matter in how far they are from 1.
    digits = 5 if 0.99 < value < 1.1 else 3
    return f"{value:.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def sentence(text: str) -> str:
    text = text.strip()
    return text[:1].upper() + text[1:] + ("" if not text or text.endswith((".", "?", "!")) else ".")


def size(amount: float) -> str:
    power = min(4, int(math.log(max(amount, 1), 1000)))
    return f"{number(amount / 1000**power)} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
