"""The order of a run: stretches of steps, with reports, saves and validations between them, then the test."""

import signal
from collections.abc import Callable
from typing import Any

from rich.console import Console

from flowtt_torchrec.dlrm.checkpoints import Checkpoints
from flowtt_torchrec.dlrm.console import plain_console
from flowtt_torchrec.dlrm.curves import Record
from flowtt_torchrec.dlrm.options import Options
from flowtt_torchrec.dlrm.splits import AnyLoader, Splits
from flowtt_torchrec.dlrm.steps import Stepper
from flowtt_torchrec.dlrm.stopping import leave

# Progress is printed after each tenth of the run, and at least this often.
MOST_STEPS_UNREPORTED = 1000


def train_and_test(
    stepper: Stepper,
    splits: Splits,
    checkpoints: Checkpoints,
    options: Options,
    console: Console,
    on_step: Callable[[str], None],
    record: Record,
    keep_model: bool,
) -> dict[str, Any]:
    """The measured entries of metrics.json. On a signal it saves and exits. `keep_model` saves the last step."""
    per_epoch = len(splits.train)
    total = per_epoch * options.epochs
    report_every = min(-(-total // 10), MOST_STEPS_UNREPORTED)
    validate_every = options.validation_freq_within_epoch or per_epoch
    step = checkpoints.step

    def validates(step: int) -> bool:
        return len(splits.validation) > 0 and step % per_epoch % validate_every == 0

    def saves(step: int) -> bool:
        return options.checkpoint_every > 0 and (keep_model if step == total else step % options.checkpoint_every == 0)

    def pauses(step: int) -> bool:
        return step == total or step % report_every == 0 or validates(step) or saves(step)

    def save(background: bool) -> None:
        checkpoints.wait()
        stepper.refuse_diverged(splits.train, step)
        checkpoints.save(step, stepper.model, stepper.optimizer, background)

    def stop_if_asked() -> None:
        number = stepper.stop.agreed
        if not number:
            return
        if options.checkpoint_every and step > checkpoints.step:
            save(background=False)
        checkpoints.wait()
        kept = "saved; pass --resume to go on" if options.checkpoint_every else "lost to --checkpoint-every 0"
        message = f"Stopped by {signal.Signals(number).name} after step {step:,}, which is {kept}"
        plain_console(quiet=not stepper.is_first, stderr=True).print(message)
        leave(number)

    def evaluate(name: str, loader: AnyLoader) -> dict[str, Any]:
        scores = stepper.evaluate(loader)
        stop_if_asked()
        assert scores is not None
        console.print(f"{name.capitalize()}: {scores}")
        record(step, {f"{name}/auc": scores.auc, f"{name}/logloss": scores.logloss})
        return {f"{name}_{key}": value for key, value in scores._asdict().items()}

    for pause in filter(pauses, range(step + 1, total + 1)):
        loss, step = stepper.train(splits.train, range(step, pause))
        on_step(f"Step {step:,}/{total:,}: loss {loss:.4f}, {stepper.samples_per_second:,.0f} samples/s")
        record(step, {"train/loss": loss, "train/samples_per_second": stepper.samples_per_second})
        stop_if_asked()
        if saves(step):
            save(options.background_saves)
        if validates(step) and step < total:
            evaluate("validation", splits.validation)

    results: dict[str, Any] = {}
    for name, loader in (("validation", splits.validation), ("test", splits.test)):
        if len(loader):
            results |= evaluate(name, loader)
    checkpoints.wait()
    if not keep_model:
        # Other runs follow, so a signal after the last batch counts too.
        stepper.stop.agree()
        stop_if_asked()
    return results | {"steps": total, "samples_per_second": stepper.samples_per_second}
