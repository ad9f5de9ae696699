"""`torchpace tune`: a script, run briefly with other settings of its loader."""

import math
import os
from dataclasses import asdict, replace

from .._analysis.comparing import fairness
from .._analysis.comparing.runs import Runs, common_rate
from .._util.progress import progress_bar
from .._util.terminal import say
from .._util.text import number, paragraphs, printable
from .._values.comparison import Comparison, Entry
from .._values.report import Report
from .search import candidates
from .trials import FEWEST_STEPS, Script, Setting, Site, Trial, Wanted

_MOST_RUNS = 6
_PATIENCE = 3  # runs in a row that gain nothing
_A_GAIN = 1.03
_SLOWEST, _SLACK_S = 3, 20  # times the first run, and more, before a run counts as hung
_SHOWN_LINES = 15


def _setting_of(report: Report) -> Setting:
    values = (report.context.get(name) for name in ("persistent_workers", "prefetch"))
    return Setting(report.context.get("num_workers", 0), *map(bool, values))


def _attempt(script: Script, position: int, wanted: Wanted | None, first_s: float | None) -> Trial:
    label = f"Run {position} of at most {_MOST_RUNS}, {wanted.setting if wanted else 'as written'}"
    limit_s = math.inf if first_s is None else _SLOWEST * first_s + _SLACK_S
    say(f"{label} ...")
    with progress_bar("running", None, "", None) as advance:
        trial = script.run(wanted, limit_s, lambda: advance(0))
    if report := trial.report:
        rate = common_rate([report])
        pace = f"{number(Runs([report], rate).throughput)} {rate or 'steps'}/s"
        say(
            printable(f"  {pace}, bottleneck {report.diagnosis.bottleneck} ({trial.seconds:.0f} s)")
        )
    else:
        say(printable(f"  failed: {trial.error}"))
    return trial


def _change(site: Site, old: Setting, new: Setting) -> str:
    is_trainers = any("/transformers/trainer" in call for call in site.inside)
    arguments = ", ".join(
        f"{'dataloader_' * is_trainers}{name}={getattr(new, name)}"
        for name in ("num_workers", "persistent_workers")
        if getattr(new, name) != getattr(old, name)
    )
    place = f"{os.path.relpath(site.file)}:{site.line}"
    changes = [f"give {'TrainingArguments' if is_trainers else 'the loader'} {arguments}"] * bool(
        arguments
    )
    if new.prefetch and not old.prefetch:
        what = "the result of get_train_dataloader()" if is_trainers else "the loader"
        changes.append(f"wrap {what} in torchpace.prefetch()")
    return f"The loader is made at {place} (`{site.source}`): {', and '.join(changes)}."


def _conclusion(
    site: Site | None, first: Report, settings: dict[str, Setting], chosen: Entry
) -> str:
    found = first.diagnosis
    if site is None:
        return f"No DataLoader feeds the steps, so there was nothing to try. {found.advice}"
    if chosen.within_noise:
        tried = (
            "No setting gains more than the noise" if len(settings) > 1 else "The loader keeps up"
        )
        return f"{tried}, so leave it as it is. Bottleneck: {found.bottleneck}. {found.advice}"
    change = _change(site, _setting_of(first), settings[chosen.label])
    return f"To gain {chosen.change:.0%}, use {chosen.label}. No other gains clearly more. {change}"


def tune(script: Script) -> Comparison:
    say(
        paragraphs(
            [
                f"torchpace will start {script.command[0]} several times, {_MOST_RUNS} at most, "
                f"and end it after {script.steps} steps. Whatever it writes or logs, it will do "
                "each time."
            ]
        )
    )
    first = _attempt(script, 1, None, None)
    if first.report is None and FEWEST_STEPS <= first.steps < script.steps:
        script = replace(script, steps=first.steps)
        say(f"The script ends after {first.steps} steps, so runs are that long.")
        first = _attempt(script, 1, None, None)
    if first.report is None:
        for line in first.output.splitlines()[-_SHOWN_LINES:]:
            say(printable(f"  | {line}"))
        raise ValueError(
            f"tune: the script fails as it is written ({first.error}); try it with `torchpace run`"
        )
    site, written = first.found.site, _setting_of(first.report)
    trials, reports = {written: first}, {written: first.report}
    best, in_vain = written, 0

    def pace(setting: Setting) -> float:
        return Runs([reports[setting]], common_rate(list(reports.values()))).throughput

    while site and len(trials) < _MOST_RUNS and in_vain < _PATIENCE:
        untried = (
            s for s in candidates(best, reports[best], trials[best].found) if s not in trials
        )
        if (setting := next(untried, None)) is None:
            break
        trial = trials[setting] = _attempt(
            script, len(trials) + 1, Wanted(site, setting), first.seconds
        )
        if trial.report:
            reports[setting] = trial.report
            gains = pace(setting) > _A_GAIN * pace(best)
            best, in_vain = (setting, 0) if gains else (best, in_vain + 1)

    labels = {setting: f"{setting}{' (as written)' * (setting == written)}" for setting in trials}
    rate = common_rate(list(reports.values()))
    measured = {
        setting: Runs([report], rate, took_turns=True) for setting, report in reports.items()
    }
    entries = {
        setting: measured[setting].entry(label, asdict(setting), measured[written])
        if setting in measured
        else Entry(label, asdict(setting), error=trials[setting].error)
        for setting, label in labels.items()
    }
    warnings = fairness.disturbances({labels[s]: [report] for s, report in reports.items()})
    if first.report.context.get("iterable_dataset") and best.num_workers > max(
        written.num_workers, 1
    ):
        warnings.append("an iterable dataset must split itself among workers, or samples repeat")
    advice = _conclusion(
        site, first.report, {label: s for s, label in labels.items()}, entries[best]
    )
    return Comparison(
        f"{rate or 'steps'}/s", labels[written], list(entries.values()), (), tuple(warnings), advice
    )
