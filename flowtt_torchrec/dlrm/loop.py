"""The order of a run: stretches of steps, with reports, saves and validations between them, then the test."""

import itertools
from typing import Any

from rich.console import Console

from flowtt_torchrec.dlrm.checkpoints import Checkpoints
from flowtt_torchrec.dlrm.curves import Record
from flowtt_torchrec.dlrm.options import Options
from flowtt_torchrec.dlrm.scores import Scores
from flowtt_torchrec.dlrm.splits import AnyLoader, Splits
from flowtt_torchrec.dlrm.steps import Stepper

# Progress is printed after each tenth of the run, and at least this often.
MOST_STEPS_UNREPORTED = 1000


def train_and_test(
    stepper: Stepper, splits: Splits, checkpoints: Checkpoints, options: Options, console: Console, record: Record
) -> dict[str, Any]:
    """The measured entries of metrics.json."""
    per_epoch = len(splits.train)
    total = per_epoch * options.epochs
    report_every = min(-(-total // 10), MOST_STEPS_UNREPORTED)
    validate_every = options.validation_freq_within_epoch or per_epoch

    def validates(step: int) -> bool:
        return len(splits.validation) > 0 and step % per_epoch % validate_every == 0

    def saves(step: int) -> bool:
        return options.checkpoint_every > 0 and (step % options.checkpoint_every == 0 or step == total)

    def pauses(step: int) -> bool:
        return step == total or step % report_every == 0 or validates(step) or saves(step)

    def evaluate(name: str, loader: AnyLoader, step: int) -> Scores:
        scores = stepper.evaluate(loader)
        console.print(f"{name.capitalize()}: {scores}")
        record(step, {f"{name}/auc": scores.auc, f"{name}/logloss": scores.logloss})
        return scores

    stops = filter(pauses, range(checkpoints.step + 1, total + 1))
    for start, step in itertools.pairwise(itertools.chain([checkpoints.step], stops)):
        loss = stepper.train(splits.train, range(start, step))
        console.print(f"Step {step:,}/{total:,}: loss {loss:.4f}, {stepper.samples_per_second:,.0f} samples/s")
        record(step, {"train/loss": loss, "train/samples_per_second": stepper.samples_per_second})
        if saves(step):
            checkpoints.save(step, stepper.model, stepper.optimizer)
        if validates(step) and step < total:
            evaluate("validation", splits.validation, step)

    results: dict[str, Any] = {}
    for name, loader in (("validation", splits.validation), ("test", splits.test)):
        if len(loader):
            scores = evaluate(name, loader, total)
            results |= {f"{name}_{key}": value for key, value in scores._asdict().items()}
    return results | {"steps": total, "samples_per_second": stepper.samples_per_second}
