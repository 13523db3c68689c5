"""Saving and restoring a synchronous verl trainer between two steps, in verl's own checkpoint layout."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from verl.trainer.ppo.v1 import trainer_base

from trainer_agent.agent import Agent
from trainer_agent.errors import warn
from trainer_agent.integrations import folders
from trainer_agent.integrations.verl import workers

DEFAULT_EVERY = 20
FSDP = ("fsdp", "fsdp2")
_OWN_FILE = "trainer.json"


def why_not_restorable(trainer: Any, workers_problem: str | None) -> str | None:
    config = trainer.config
    if trainer.trainer_mode != "sync":
        return f"trainer_mode is {trainer.trainer_mode}; `steadyrun run` can roll it back by relaunching"
    if workers_problem:
        return workers_problem
    for role in [config.actor_rollout_ref.actor, *([config.critic] if trainer.use_critic else [])]:
        if role.strategy not in (*FSDP, "megatron"):
            return f"the {role.strategy} engine's checkpoints are not supported"
        if role.checkpoint.get("async_save"):
            return "checkpoint.async_save is on"
        if not {"model", "optimizer", "extra"} <= set(role.checkpoint.save_contents) & set(
            role.checkpoint.load_contents
        ):
            return "its checkpoints leave out the model, the optimizer or the extra state"
    if not all(callable(getattr(trainer.train_dataloader, name, None)) for name in ("state_dict", "load_state_dict")):
        return f"the dataloader {type(trainer.train_dataloader).__name__} has no state_dict and load_state_dict"
    hooks = ("checkpoint_manager", "train_dataloader_it", "_fetch_one_gen_batch", "replay_buffer")
    return next((f"no {name} hook" for name in hooks if not hasattr(trainer, name)), None)


class State:
    def __init__(self, trainer: Any, agent: Agent) -> None:
        self._trainer, self._agent = trainer, agent
        self._root = Path(trainer.config.trainer.default_local_dir).absolute()
        self._groups = {"actor": trainer.actor_rollout_wg} | (
            {"critic": trainer.critic_wg} if trainer.use_critic else {}
        )
        self._scalable = all(workers.on_actors(trainer, workers.can_scale_lr))
        self._cap = math.inf

    def register(self, every: int | None) -> str:
        """Hand the agent our hooks, and say what it will do with them."""
        save_freq = self._trainer.config.trainer.save_freq
        every = every or (save_freq if save_freq > 0 else DEFAULT_EVERY)
        folder = self._folder(every)
        self._agent.checkpoints(folder, every, save=self._save, load=self._load, finite=self._finite)
        self._agent.remedies(resync=self._resync, skip_data=self._skip_data)
        if self._scalable:
            self._agent.remedies(scale_lr=self._scale_lr, cap_lr=self._cap_lr)
        return f"Restore points go to {folder} every {every} steps."

    def _folder(self, every: int) -> Path:
        """The last run's, if this job is its continuation and it has not gone on without us since."""
        trainer, runs = self._trainer, self._root / folders.OWN_FOLDER
        last = max(runs.glob("run-*"), default=None)
        # Jobs that verl starts from scratch often share a folder, and are other experiments.
        continues = trainer.global_steps > 0 or trainer.checkpoint_callback.options.run_id
        if last and continues and trainer.config.trainer.resume_mode == "auto":
            reached = max((int(path.name.split("-")[1]) for path in last.glob("step-*-*")), default=0)
            if trainer.global_steps <= reached + every:
                return last
        return runs / time.strftime("run-%Y%m%d-%H%M%S", time.gmtime())

    def _save(self, folder: Path) -> None:
        trainer, step = self._trainer, self._agent.step
        saved = trainer.checkpoint_callback.saved
        if saved and saved[0] == step:
            folders.link_tree(Path(saved[1]), folder)
        else:
            with self._sampler_asleep(step):
                try:
                    for role, group in self._groups.items():
                        group.save_checkpoint(str(folder / role), None, step, max_ckpt_to_keep=None)
                finally:
                    workers.leave_rotation(trainer, [folder])
            torch.save(trainer.train_dataloader.state_dict(), folder / "data.pt")
        # verl does not save its adaptive KL coefficient.
        controller = getattr(trainer, "kl_ctrl_in_reward", None)
        own = {"step": step, "kl": controller and float(controller.value), "cap": self._cap}
        (folder / _OWN_FILE).write_text(json.dumps(own))

    def _load(self, folder: Path) -> None:
        """It leaves the sampler asleep, for the resync that follows every load."""
        trainer, own = self._trainer, json.loads((folder / _OWN_FILE).read_text())
        trainer.checkpoint_manager.sleep_replicas()
        for role, group in self._groups.items():
            group.load_checkpoint(local_path=str(folder / role), del_local_after_load=False)
        trainer.train_dataloader.load_state_dict(torch.load(folder / "data.pt", weights_only=False))
        trainer.train_dataloader_it, trainer.global_steps = None, own["step"]
        trainer.replay_buffer.input_exhausted = False
        trainer.checkpoint_callback.saved = None
        if own["kl"] is not None and hasattr(trainer, "kl_ctrl_in_reward"):
            trainer.kl_ctrl_in_reward.value = own["kl"]
        if own["cap"] != self._cap:
            self._cap_lr(own["cap"])
        self._abandon_after(own["step"], folder)

    def _abandon_after(self, step: int, restored: Path) -> None:
        """verl must neither resume from its later checkpoints, nor write over them, nor rotate by their number."""
        saves = folders.numbered(self._root, folders.VERL_PREFIX)
        later = [folder for each, folder in saves.items() if each > step]
        if not later:
            return
        # It resumes from this step instead, which its rotation may have taken, or it may never have saved.
        if step and not (self._root / f"{folders.VERL_PREFIX}{step}" / "actor").is_dir():
            folders.link_tree(restored, self._root / f"{folders.VERL_PREFIX}{step}")
        folders.point_verl_at(self._root, step or None)
        warn(f"verl's checkpoints from after step {step} are now in {folders.set_aside(self._root, later)}")
        workers.leave_rotation(self._trainer, later)

    @contextmanager
    def _sampler_asleep(self, step: int) -> Iterator[None]:
        """A save needs the device memory that the sampler holds, which is why verl too saves while it sleeps."""
        self._trainer.checkpoint_manager.sleep_replicas()
        try:
            yield
        finally:
            self._trainer.checkpoint_manager.update_weights(step)

    def _finite(self) -> bool:
        # Megatron frees the storage of offloaded weights, so they cannot be read here.
        if self._trainer.config.actor_rollout_ref.actor.strategy not in FSDP:
            return True
        return all(workers.on_actors(self._trainer, workers.finite))

    def _resync(self) -> None:
        self._trainer.checkpoint_manager.update_weights(self._agent.step)

    def _scale_lr(self, factor: float) -> None:
        workers.on_actors(self._trainer, workers.scale_lr, factor)

    def _cap_lr(self, limit: float) -> None:
        self._cap = limit
        workers.on_actors(self._trainer, workers.cap_lr, limit)

    def _skip_data(self, steps: int) -> None:
        data = self._trainer.config.data
        # If a custom dataloader ends here, verl's next fetch finds that too and ends the run.
        with suppress(trainer_base.DataLoaderExhausted):
            for _ in range(steps * data.train_batch_size // (data.get("gen_batch_size") or data.train_batch_size)):
                self._trainer._fetch_one_gen_batch()
