"""The Bayes-adaptive MDP: the problem, its Bellman recursions, and the policy that they give."""
