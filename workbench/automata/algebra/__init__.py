"""The algebra of an automaton: its semigroup, its groups, its quotients and its cascade."""
