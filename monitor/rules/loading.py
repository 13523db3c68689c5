"""Reading a rules file."""

import tomllib
from pathlib import Path

from monitor.rules.config import RulesError, RuleSet


def load_rules(path: str | Path) -> RuleSet:
    """The rules in a TOML file. Raises RulesError, naming the file and every problem in it."""
    try:
        return RuleSet.parse(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise RulesError(f"{path}: cannot read the rules file: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise RulesError(f"{path}: not UTF-8 text; save the rules file as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise RulesError(f"{path}: not valid TOML: {error}") from error
    except RulesError as error:
        raise RulesError(f"{path}: {error}") from error
