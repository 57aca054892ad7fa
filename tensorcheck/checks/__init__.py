"""The policy, and the rules: pure functions from results to findings, which `table` lists."""
