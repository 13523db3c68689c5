"""Where notifications go. A target's URL holds its password, so nothing here ever repeats one."""

import hashlib
import logging
from collections.abc import Iterable

import apprise

from monitor.alerts.messages import Message
from trainer_agent.errors import SteadyrunError

# Apprise's own log quotes URLs and the answers to them. `disabled` would not last: uvicorn's set-up resets it.
logging.getLogger("apprise").addFilter(lambda _: False)

SEND_SECONDS = 60


class Target:
    def __init__(self, url: str, number: int) -> None:
        self.id = hashlib.sha256(url.encode(errors="replace")).hexdigest()[:32]
        self._apprise = apprise.Apprise(asset=apprise.AppriseAsset(app_id="Steadyrun", app_desc="Steadyrun"))
        if not self._apprise.add(url):
            raise SteadyrunError(
                f"notification target {number} is not a URL that Apprise knows, such as slack://A/B/C, "
                "mailtos://user:password@host?to=name@host or, for your own webhook, jsons://host/path"
            )
        self.name = f"target {number} ({self._apprise[0].service_name})"

    def send(self, message: Message) -> bool:
        return bool(
            self._apprise.notify(
                message.body, message.title, message.level, apprise.NotifyFormat.TEXT, timeout=SEND_SECONDS
            )
        )


def parse_targets(urls: Iterable[str]) -> list[Target]:
    return [Target(url, number) for number, url in enumerate(dict.fromkeys(urls), 1)]
