"""How often `diff --fail-over 5%` errs, on seeded step times: python -m benchmarks.gate"""

from collections.abc import Callable

import numpy as np

from gpuscope.analysis.slowdown import Slowdown, StepTimes
from gpuscope.trace import Floats

LIMIT = 0.05
Change = Callable[[np.random.Generator, int], Floats | float]

CHANGES: dict[str, Change] = {
    "None": lambda dice, steps: 1.0,
    "2% slower": lambda dice, steps: 1.02,
    "10% slower": lambda dice, steps: 1.1,
    "20% slower": lambda dice, steps: 1.2,
    "1.2 to 4 times as slow": lambda dice, steps: dice.uniform(1.2, 4, steps),
    "Every third step twice as slow": lambda dice, steps: 1.0 + (np.arange(steps) % 3 == 1),
}


def outcomes(change: Change, steps: int, jitter: float, stalls: float, trials: int) -> tuple[float, float]:
    """The shares that fail and that cannot tell. A share `stalls` of the steps is three times as slow."""
    dice, sizes = np.random.default_rng(0), np.ones(steps, np.int64)
    failed = undecided = 0
    for _ in range(trials):
        before, after = dice.lognormal(0, jitter, (2, steps)) * np.where(
            dice.random((2, steps)) < stalls, 3, 1
        )
        found = Slowdown.of(StepTimes(before, sizes), StepTimes(after * change(dice, steps), sizes))
        if found.proof(LIMIT):
            failed += 1
        else:
            undecided += found.open(LIMIT)
    return failed / trials, undecided / trials


def main() -> None:
    runs = [(steps, jitter, 0.0) for jitter in (0.02, 0.1) for steps in (3, 6, 20)]
    runs += [(20, 0.25, 0.0), (20, 0.02, 0.02)]
    print(f"| Steps | Jitter | Stalls | {' | '.join(CHANGES)} |\n{'|---' * (3 + len(CHANGES))}|")
    for steps, jitter, stalls in runs:
        rates = (outcomes(change, steps, jitter, stalls, 1000) for change in CHANGES.values())
        cells = (f"{failed:.1%}" + f" + {undecided:.1%}" * bool(undecided) for failed, undecided in rates)
        print(f"| {steps} | {jitter:.0%} | {stalls:.0%} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
