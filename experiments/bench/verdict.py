"""Findings in words, and what follows from them."""

from oribi.errors import format_bytes
from oribi.experiments.bench.probes import Finding

_NEARLY = 0.8  # A part that the whole comes so close to sets its pace.
_ADVICE = {
    "envs": "The envs set the pace, so more cores help and more devices do not.",
    "acting": "Choosing actions sets the pace. Raise --num-envs, or try --actors and --actor-devices.",
    "learning": "The learner sets the pace. Use more devices, or a smaller --torso.",
    "sharing": "No part is slow alone, so they compete for the same cores or device. More cores help, as does "
    "--actor-devices 1 with several GPUs.",
}


def describe(finding: Finding) -> str:
    """A line with a label, and any warning below it."""
    if "error" in finding:
        text = f"FAILED {finding.get('agent', '')}: {finding['error']}"
    else:
        text = _DESCRIBERS[finding["kind"]](finding)
    return f"{finding['kind']:<12}{text}"


def conclude(findings: list[Finding]) -> Finding:
    """The bottleneck of the fastest layout for Atari, and the flags that give that layout."""
    measured = [each for each in findings if "frames_per_second" in each and each["agent"] == "Impala"]
    if not measured:
        return {}
    fastest = max(each["frames_per_second"]["whole"] for each in measured)
    # More devices must earn their keep.
    best = next(each for each in measured if each["frames_per_second"]["whole"] >= 0.9 * fastest)
    rates = best["frames_per_second"]
    slowest = min("acting", "learning", key=rates.__getitem__)
    if rates["whole"] < _NEARLY * rates[slowest]:
        slowest = "sharing"
    elif slowest == "acting" and rates["acting"] >= _NEARLY * rates["envs"]:
        slowest = "envs"
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in best["flags"].items())
    return {"bottleneck": slowest, "advice": _ADVICE[slowest], "flags": flags}


def _hardware(found: Finding) -> str:
    simulated = " (simulated on one CPU)" if found["simulated"] else ""
    versions = ", ".join(f"{name} {found['versions'][name]}" for name in ("oribi", "python", "jax"))
    text = f"{found['devices']} x {found['device']}{simulated}, {found['cores']} cores, "
    return f"{text}{format_bytes(found['memory'])} free; {versions}" + (
        f"\n{found['warning']}" if found["warning"] else ""
    )


def _atari(found: Finding) -> str:
    rates = ", ".join(f"{name} {frames:,.0f}" for name, frames in found["frames_per_second"].items())
    subject = f"{found['agent']} on {found['flags']['devices']} device(s)"
    return f"{subject}, frames/s: {rates} ({found['updates_per_second']:.1f} updates/s)"


def _mark(found: Finding) -> str:
    return "ok" if found["passed"] else "FAILED"


_DESCRIBERS = {
    "hardware": _hardware,
    "gradient": lambda found: (
        f"{_mark(found)}: {found['agent']}'s in {found['dtype']} is within {found['difference']:.1e} of one CPU's"
    ),
    "learning": lambda found: (
        f"{_mark(found)}: {found['env']} scores {found['return']:.0f} after {found['seconds']:.0f} s"
    ),
    "atari": _atari,
    "jax": lambda found: f"{found['steps_per_second']:,.0f} steps/s in a compiled loop of {found['seeds']} seed(s)",
    "unfinished": lambda found: f"{found['group']}: {found['cause']}",
}
