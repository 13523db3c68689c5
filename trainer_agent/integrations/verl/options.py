"""The settings under `trainer.steadyrun`."""

from typing import Any

from omegaconf import OmegaConf
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trainer_agent.errors import SteadyrunError
from trainer_agent.protocol import Id, Name, OnCritical


class Options(BaseModel):
    # There is no token here: verl prints its config and sends it to trackers.
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    name: Name | None = None
    url: str | None = None
    run_id: Id | None = None
    every: int | None = Field(None, ge=0)
    on_critical: OnCritical | None = None
    max_rollbacks: int = Field(3, ge=0, le=1000)
    wait_for_verdict: bool = False
    rules: dict[str, Any] = {}
    forward: bool = False
    callback: str | None = None

    def for_agent(self) -> dict[str, Any]:
        return self.model_dump(exclude={"name", "every", "forward", "callback"})


def read_options(config: Any) -> Options:
    given = config.trainer.get("steadyrun") or {}
    try:
        return Options.model_validate(
            OmegaConf.to_container(given, resolve=True) if OmegaConf.is_config(given) else given
        )
    except ValidationError as error:
        problems = (
            ".".join(["trainer.steadyrun", *map(str, each["loc"])]) + f": {each['msg']}" for each in error.errors()
        )
        raise SteadyrunError(f"{'; '.join(problems)}. The settings are {', '.join(Options.model_fields)}.") from None
