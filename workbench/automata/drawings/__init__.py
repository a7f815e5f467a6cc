"""Pictures of automata, cascades and semigroups."""
