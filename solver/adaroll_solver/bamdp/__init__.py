"""The Bayes-adaptive MDP: the problem, its Bellman recursions, and the policy that they give.

Start at solve.py, which states a `Problem` and picks one of these to solve it:

    bellman.py        the paper's recursion over a whole batch, in `bellman_backup`
    lagrangian.py     the same for one question at a price, which serves a sum of any size
    lowest_first.py   a rule that serves a minimum of any size

stopping.py holds the recursion behind "until_solved", which the default strategy uses.
"""
