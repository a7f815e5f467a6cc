"""Tensor product decomposition (McCoy et al. 2019): explain vectors as sums of filler ⊗ role."""
