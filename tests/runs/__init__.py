from tests.quick_runs import by_chance  # noqa: F401  (the stored run in training/format_1 names it)
