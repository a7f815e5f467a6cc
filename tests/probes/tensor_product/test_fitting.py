"""Representations are planted here by plain loops over the published definitions."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression

from probes.tensor_product.fitting import ROLE_SCHEMES, compare_role_schemes, fit_tensor_product

FILLERS, LENGTH, WIDTH, D = 4, 5, 2, 48


def sequences(n=1500, seed=0, fillers=FILLERS):
    random = np.random.default_rng(seed)
    return [random.integers(fillers, size=random.integers(1, LENGTH + 1)).tolist() for _ in range(n)]


def padded(rows):
    return torch.tensor([row + [-100] * (LENGTH - len(row)) for row in rows])


def planter(scheme, seed=0, fillers=FILLERS, d_filler=FILLERS):
    """A function from a sequence to its vector under a scheme, with random parameters."""
    random = np.random.default_rng(seed)
    filler_vectors = random.normal(size=(fillers, d_filler))
    v, w, u = random.normal(size=WIDTH), random.normal(size=WIDTH), random.normal(size=(WIDTH, WIDTH))
    L, R = (np.array([[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]]) for a in random.uniform(0.8, 2.2, 2))
    power, table = np.linalg.matrix_power, {}

    def free(key, width=12):
        return table.setdefault(key, random.normal(size=width))

    def role(row, i):
        back, edged = len(row) - 1 - i, ["#", *row, "#"]
        return {
            "left-to-right": lambda: free(i),
            "right-to-left": lambda: free(back),
            "bidirectional": lambda: free((i, back)),
            "wickel": lambda: free((edged[i], edged[i + 2])),
            "bag-of-words": lambda: free(None),
            "recursive-left-to-right": lambda: power(L, i) @ v,
            "recursive-right-to-left": lambda: power(R, back) @ w,
            "summed": lambda: power(L, i) @ v + power(R, back) @ w,
            "multiplied": lambda: (power(L, i) @ u @ power(R, back)).ravel(),
            "parity": lambda: free(i % 2),
        }[scheme]()

    weight, bias = random.normal(size=(d_filler * len(role([0], 0)), D)), random.normal(size=D)
    return lambda row: (
        sum(np.kron(filler_vectors[f], role(row, i)) for i, f in enumerate(row)) @ weight + bias
    )


def planted(scheme, rows, **options):
    return torch.tensor(np.array(list(map(planter(scheme, **options), rows))))


def noisy(vectors, share):
    noise = torch.randn(vectors.shape, generator=torch.Generator().manual_seed(0), dtype=vectors.dtype)
    return vectors + noise * (vectors.var(0).mean() * share / (1 - share)).sqrt()


@pytest.mark.parametrize("scheme", ROLE_SCHEMES)
def test_a_scheme_fits_what_was_planted_with_it(scheme):
    rows = sequences()
    d_role = WIDTH if scheme.startswith(("recursive", "summed", "multiplied")) else 30
    assert fit_tensor_product(planted(scheme, rows), rows, scheme, d_role=d_role).error < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ROLE_SCHEMES)
def test_picks_the_planted_scheme(scheme):
    rows = [list(row) for row in dict.fromkeys(map(tuple, sequences()))]
    comparison = compare_role_schemes(planted(scheme, rows), rows, d_role=[WIDTH, 20])
    assert comparison.best.scheme == scheme
    assert comparison.best.error < 0.02


@pytest.mark.parametrize("scheme", ["right-to-left", "bag-of-words"])
def test_picks_it_through_noise_and_reports_the_noise(scheme):
    rows = sequences(4000)
    best = compare_role_schemes(noisy(planted(scheme, rows), 0.3), rows).best
    assert best.scheme == scheme
    assert best.error == pytest.approx(0.3, abs=0.06)


def test_random_vectors_have_no_scheme_even_if_each_sequence_has_its_own():
    rows, random = sequences(), np.random.default_rng(0)
    own = {tuple(row): random.normal(size=D) for row in rows}
    comparison = compare_role_schemes(np.array([own[tuple(row)] for row in rows]), rows)
    assert comparison.best is None
    assert comparison.table["error"].min() > 0.97
    assert "No role scheme" in comparison.plot().layout.title.text


def test_full_width_is_linear_regression_on_the_pairs():
    rows = sequences()
    vectors, held_out = noisy(planted("wickel", rows), 0.2), torch.arange(len(rows)) >= 1000
    pairs = (padded(rows)[..., None] == torch.arange(FILLERS)).flatten(1).numpy()
    expected = LinearRegression().fit(pairs[:1000] * 1.0, vectors[:1000]).predict(pairs[1000:] * 1.0)
    fit = fit_tensor_product(vectors, rows, "left-to-right", held_out=held_out)
    np.testing.assert_allclose(fit.encode(rows[1000:]), expected, atol=1e-2)
    actual = vectors[1000:].numpy()
    error = np.square(actual - expected).sum() / np.square(actual - vectors[:1000].mean(0).numpy()).sum()
    assert fit.error == pytest.approx(error, rel=1e-4)
    assert fit.n_parameters == FILLERS**2 + LENGTH**2 + FILLERS * LENGTH * D + D


def test_the_factors_rebuild_a_vector_and_the_recursion_its_roles():
    rows = sequences()
    vectors = planted("multiplied", rows)
    fit = fit_tensor_product(vectors, rows, "multiplied", d_role=WIDTH)
    L, u, R = (fit.role_parameters[name] for name in "LuR")
    row = next(row for row in rows if len(row) == 3)
    product = sum(
        fit.filler_vectors[filler].outer((L.matrix_power(i) @ u @ R.matrix_power(2 - i)).flatten())
        for i, filler in enumerate(row)
    )
    rebuilt = fit.bias + torch.einsum("pq,pqd->d", product, fit.weight)
    torch.testing.assert_close(rebuilt, vectors[rows.index(row)], atol=0.05, rtol=0)


def test_a_large_vocabulary_is_fitted_with_narrow_fillers():
    rows = sequences(3000, fillers=500)
    vectors = planted("left-to-right", rows, fillers=500, d_filler=3)
    fit = fit_tensor_product(vectors, rows, "left-to-right", d_filler=3)
    assert fit.filler_vectors.shape == (500, 3)
    assert fit.error < 0.01


def test_every_state_is_fitted_as_its_own_prefix():
    rows, plant = sequences(600), planter("right-to-left")
    states = torch.full((len(rows), LENGTH, D), torch.nan)
    for number, row in enumerate(rows):
        states[number, : len(row)] = torch.tensor(np.array([plant(row[: i + 1]) for i in range(len(row))]))
    best = compare_role_schemes(states, rows).best
    assert best.scheme == "right-to-left"
    torch.testing.assert_close(best.encode_prefixes(rows), states.nan_to_num(), atol=1e-2, rtol=0)


def test_roles_may_be_a_function_or_be_given():
    rows = sequences()
    vectors = planted("parity", rows)
    schemes = {
        "function": lambda row: ["odd" if i % 2 else "even" for i in range(len(row))],
        "given": (torch.arange(LENGTH) % 2).expand(len(rows), -1),
        "lists": [[i % 2 for i in range(len(row))] for row in rows],
        "plain": "Left to right",
    }
    comparison = compare_role_schemes(vectors, rows, schemes)
    assert comparison.table["error"].max() < 1e-6
    assert comparison.best.scheme != "plain"
    assert comparison["function"].roles == ("even", "odd")
    encoded = comparison["given"].encode([[1, 2]], roles=[[0, 1]])
    torch.testing.assert_close(encoded, comparison["function"].encode([[1, 2]]))


@pytest.mark.parametrize("scheme", ["wickel", "bidirectional"])
def test_the_form_of_the_sequences_makes_no_difference(scheme):
    rows = sequences(500)
    vectors, tokens = noisy(planted(scheme, rows), 0.1), padded(rows)
    left_padded = torch.tensor([[3] * (LENGTH - len(row)) + row for row in rows])
    held_out = torch.arange(500) >= 400
    forms = [
        (tokens.numpy(), None),
        (left_padded, (tokens >= 0).flip(1)),
        (["".join("abcd"[filler] for filler in row) for row in rows], None),
        ([torch.tensor(row) for row in rows], None),
    ]
    expected = fit_tensor_product(vectors, rows, scheme, held_out=held_out, d_role=30).error
    for fillers, mask in forms:
        fit = fit_tensor_product(vectors, fillers, scheme, mask=mask, held_out=held_out, d_role=30)
        assert fit.error == pytest.approx(expected)


def test_binding_unbinding_and_editing():
    rows, plant = sequences(), planter("left-to-right")
    fit = fit_tensor_product(planted("left-to-right", rows), rows, "left-to-right")
    vector = torch.tensor(plant([3, 1, 1, 2]))
    expected = torch.zeros(LENGTH, FILLERS).double()
    expected[range(4), [3, 1, 1, 2]] = 1
    torch.testing.assert_close(fit.unbind(vector), expected, atol=1e-3, rtol=0)
    assert fit.filler_of(vector[None], 3) == [2]
    swapped = torch.tensor(plant([3, 0, 1, 2]))
    torch.testing.assert_close(vector - fit.bind(1, 1) + fit.bind(0, 1), swapped, atol=1e-2, rtol=0)
    # What the fit does not explain survives the edit.
    edited = fit.edit(vector[None] + 5, [[3, 1, 1, 2]], [[3, 0, 1, 2]])
    torch.testing.assert_close(edited[0], swapped + 5, atol=1e-2, rtol=0)


def test_substitution_gets_the_fitted_vectors_of_unseen_sequences():
    rows, scored = sequences(), []
    vectors = planted("right-to-left", rows)

    def substitute(fitted, held_out):
        scored.extend(held_out.tolist())
        return (fitted - vectors[held_out]).norm(dim=1) < 0.1

    table = compare_role_schemes(
        vectors, rows, ["right-to-left", "bag-of-words"], substitute=substitute
    ).table
    assert table["substitution_accuracy"].tolist() == [1, 0]
    fitted = {tuple(row) for number, row in enumerate(rows) if number not in scored}
    assert not fitted & {tuple(rows[number]) for number in scored}


def test_a_rare_role_is_never_held_out_by_chance():
    rows = [[0, 1], [1, 0], [1, 1], [0, 0], [0, 1, 0, 1, 1]]
    for seed in range(5):
        fit = fit_tensor_product(torch.eye(5), rows, "left-to-right", held_out=0.5, seed=seed)
        assert fit.roles == (0, 1, 2, 3, 4)


ROWS = sequences(200)
VECTORS = planted("left-to-right", ROWS)
LONGEST = torch.tensor([len(row) == LENGTH for row in ROWS])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vectors": VECTORS[1:]}, "do not line up"),
        ({"vectors": VECTORS[:, None].expand(-1, 3, -1)}, "do not line up"),
        ({"vectors": VECTORS[:, 0]}, r"must be \[batch, d\]"),
        ({"vectors": VECTORS / 0}, "NaN or infinite"),
        ({"vectors": VECTORS * 0}, "all the same"),
        ({"fillers": padded(ROWS).float()}, "must be integers"),
        ({"fillers": []}, "no sequences"),
        ({"fillers": list(range(200))}, "list of sequences"),
        ({"fillers": [[1, 2]] * 200}, "too few sequences"),
        ({"fillers": [[]] * 200}, "all empty"),
        ({"mask": torch.ones(200, 2)}, "the mask has shape"),
        ({"roles": "sideways"}, "unknown role scheme"),
        ({"roles": lambda row: [0]}, "gave 1 roles for"),
        ({"roles": lambda row: [[0]] * len(row)}, "hashable"),
        ({"roles": torch.zeros(200, 2).long()}, "the roles have shape"),
        ({"roles": [[0] * LENGTH] + [[0]] * 199}, "fewer roles than fillers"),
        ({"held_out": LONGEST}, "the role 4 was not seen in fitting"),
        ({"held_out": 1.5}, "between 0 and 1"),
        ({"held_out": LONGEST.long()}, "one boolean for each"),
        ({"d_role": 0}, "1 or more"),
        ({"substitute": lambda fitted, rows: fitted}, "which answers were right"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        fit_tensor_product(**{"vectors": VECTORS, "fillers": ROWS, "roles": "left-to-right"} | changes)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda fit: fit.bind(0, 9), "the role 9 was not seen"),
        (lambda fit: fit.encode([[0] * 6]), "the role 5 was not seen"),
        (lambda fit: fit.encode([[7]]), "the filler 7 was not seen"),
        (lambda fit: fit.unbind(torch.zeros(3)), "vectors of 48 dimensions"),
        (lambda fit: fit.edit(VECTORS[:2], ROWS[:1], ROWS[:1]), "one vector per sequence"),
    ],
)
def test_a_fit_refuses_what_it_has_not_seen(use, message):
    with pytest.raises(ValueError, match=message):
        use(fit_tensor_product(VECTORS, ROWS, "recursive-left-to-right"))


def test_names_stay_text_in_figures():
    comparison = compare_role_schemes(VECTORS, ROWS, {"<b>": lambda row: ["<i>"] * len(row)})
    assert comparison.plot().data[0].x[0] == "&lt;b&gt;"
    assert comparison["<b>"].plot().data[0].x[0] == "&lt;i&gt;"
