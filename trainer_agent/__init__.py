"""The part of Steadyrun that runs inside the trainer."""

from trainer_agent.agent import Agent
from trainer_agent.errors import RecoveryError, SteadyrunError
from trainer_agent.probe import Probe

__all__ = ["Agent", "Probe", "RecoveryError", "SteadyrunError"]
