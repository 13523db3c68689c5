"""Running the trials of one seed, and keeping their results."""

import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from benchmarks.recovery.arms import run_arm
from benchmarks.recovery.cases import Arm, Case, Setting
from benchmarks.recovery.reuse import Reuse
from benchmarks.recovery.scoring import Outcome, Trial
from trainer_agent.rl.config import FaultKind


def run_trials(
    setting: Setting, kinds: Sequence[FaultKind], arms: Sequence[Arm], results: Path, *, reuse_steps: bool = True
) -> list[Trial]:
    """A trial that is in `results` is not run again, unless the fault-free run now ends on other weights."""
    reuse = Reuse()

    def run(arm: Arm, case: Case | None) -> Outcome:
        began = time.process_time()
        with tempfile.TemporaryDirectory() as output:
            outcome = run_arm(arm, setting.config(case, Path(output)))
        score = "" if outcome.score is None else f" at {outcome.score:.3f}"
        name, seconds = case.name if case else "no fault", time.process_time() - began
        print(f"seed {setting.seed}, {name}, {arm}: {outcome.ending}{score} ({seconds:.0f} s)", file=sys.stderr)
        return outcome

    def trial(arm: Arm, case: Case | None, known: Outcome | None = None) -> Trial:
        name = case.name.replace(", ", "-") if case else "no-fault"
        path = results / f"seed-{setting.seed}-{fault_free.checksum:016x}" / f"{name}.{arm}.json"
        if path.exists():
            return Trial.model_validate_json(path.read_bytes())
        assert fault_free.score
        done = Trial(
            arm=arm,
            case=case,
            seed=setting.seed,
            steps=setting.steps,
            fault_step=setting.fault_step,
            max_rollbacks=setting.config(case, results).guard.max_rollbacks,
            fault_free_score=fault_free.score,
            outcome=known or run(arm, case),
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(done.model_dump_json(indent=1))
        return done

    with reuse.active() if reuse_steps and not setting.on_ray else nullcontext():
        fault_free = run("unguarded", None)
        if fault_free.ending != "finished":
            raise SystemExit(f"the fault-free run did not finish: {fault_free.story}")
        watched = [] if setting.on_ray else arms  # On Ray, the fault-free run is only the yardstick.
        trials = [trial(arm, None, fault_free if arm == "unguarded" else None) for arm in watched]
        for kind in kinds:
            with reuse.forgetting():
                trials += [trial(arm, Case(kind, permanent)) for permanent in (False, True) for arm in arms]
    return trials
