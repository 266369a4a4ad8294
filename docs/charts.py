"""The charts of the page on performance, from the benchmarks' data files."""

import functools

import comparisons
import matplotlib.pyplot as plt


def chart(compare):
    gains = compare()
    first = next(iter(gains.values()))
    names = sorted({name for one in gains.values() for name in one}, key=lambda x: first.get(x, 0))
    height = 1.3 + 0.22 * (len(names) + len(gains))
    figure, axes = plt.subplots(figsize=(7, height), layout="constrained")
    for (title, one), marker in zip(gains.items(), "os^"):
        axes.plot(one.values(), [*map(names.index, one)], marker, label=title, alpha=0.8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="probprim's gain, in times", ylim=(-0.7, len(names) - 0.3))
    low, high = axes.get_xlim()
    ticks = [0.3, 1, 2, 3, 5] if high < 10 else [0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000]
    ticks = [x for x in ticks if low <= x <= high]
    axes.set_xticks(ticks, [f"{x:,}" for x in ticks])
    axes.set_yticks(range(len(names)), names)
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper left", frameon=False)


first_answers = functools.partial(chart, comparisons.of_first_answers)
warm_runs = functools.partial(chart, comparisons.of_warm_runs)
enumeration = functools.partial(chart, comparisons.of_enumeration)
approximations = functools.partial(chart, comparisons.of_approximations)
many_chains = functools.partial(chart, comparisons.of_many_chains)
smc = functools.partial(chart, comparisons.of_smc)
langevin = functools.partial(chart, comparisons.of_langevin)
