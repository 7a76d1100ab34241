"""What the benchmark records of several runs."""

from benchmarks.harness import median_run


def runs(*ratios):
    return [{"ratio": ratio, "run": n} for n, ratio in enumerate(ratios)]


def test_the_run_with_the_median_ratio_counts_and_all_ratios_are_kept():
    assert median_run(runs(3, 9, 1)) == {"ratio": 3, "run": 0, "ratios": [1, 3, 9]}


def test_of_two_middle_runs_the_worse_counts():
    assert median_run(runs(4, 1, 3, 2))["ratio"] == 2


def test_a_single_run_or_one_without_a_peer_is_kept_as_it_is():
    assert median_run(runs(2)) == {"ratio": 2, "run": 0}
    assert median_run([{"run": 0}, {"run": 1}]) == {"run": 0}
