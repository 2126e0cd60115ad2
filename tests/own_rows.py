"""The rows of the `run` fixture, which have columns of a user's own and no answer."""

ROWS = [{"question": f"{n}+{n}", "n": n, "digits": [n % 10, 7]} for n in range(30)]
NO_EVALUATION = "Run.eval_every = 0"
