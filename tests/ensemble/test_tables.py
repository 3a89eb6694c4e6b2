import copy

import numpy as np
import pytest
import torch
from alone import each_engine, fit, members, refused, same
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

import torchclinic as tc
from torchclinic.ensemble import Ensemble

pd = pytest.importorskip("pandas")

X = np.stack([np.linspace(-2, 1.75, 16), np.arange(16) % 5, np.arange(16) % 3 == 0], 1)
Y = np.array([0, 1, 1, 0] * 4)
TABLE = pd.DataFrame(X, columns=["fare", "age", "alone"]).astype({"age": int, "alone": bool})


def floats(array):
    return torch.tensor(array, dtype=torch.get_default_dtype())


def fits_alike(models, given, tensors, device="cpu", **options):
    """Fit with the arguments `given`, and compare with a fit on `tensors`."""
    found, wanted = Ensemble(models).to(device), Ensemble(models).to(device)
    fit(found, **given, **options, epochs=1)
    fit(wanted, **tensors, **options, epochs=1)
    same(found, wanted)
    torch.testing.assert_close(
        found.history.validation_loss, wanted.history.validation_loss, equal_nan=True
    )
    torch.testing.assert_close(found.predict(given["x"])[0], wanted.predict(tensors["x"])[0])
    return found


FORMS = {
    "float16": X.astype("float16"),
    "reversed": X[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": np.broadcast_to(X, X.shape),
    "fortran": np.asfortranarray(X),
    "big-endian": X.astype(">f8"),
    "mixed": TABLE,
    "nullable": TABLE.convert_dtypes(),
    "sparse": TABLE.astype({"age": pd.SparseDtype(int, 0)}),
    "index": TABLE.set_axis(range(16, 0, -1)),
    "numbered": pd.DataFrame(X),
    "two levels": TABLE.set_axis(pd.MultiIndex.from_product([["a"], [1, 2, 3]]), axis=1),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_x_is_its_numbers(name):
    given, tensors = {"x": FORMS[name], "y": pd.Series(Y)}, {"x": floats(X), "y": torch.tensor(Y)}
    fits_alike(members(), given, tensors, loss=cross_entropy).save("file.pt")
    assert Ensemble.load("file.pt", members(1)[0])(FORMS[name]).shape == (4, 16, 3)


@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool", "Int32", "boolean"])
@pytest.mark.parametrize(
    "loss",
    [cross_entropy, nn.BCEWithLogitsLoss(), mse_loss, lambda z, y: (z - (1 - y) / 3).abs().mean()],
    ids=["labels", "bce", "mse", "custom"],
)
def test_whole_targets_become_what_the_loss_takes(dtype, loss):
    y, target, outputs = pd.Series(Y).astype(dtype), torch.tensor(Y), 2
    if loss is not cross_entropy:
        y, target, outputs = y.to_frame(), floats(Y[:, None]), 1
    given = {"x": TABLE, "y": y, "validation": (TABLE[:5], y[:5])}
    tensors = {"x": floats(X), "y": target, "validation": (floats(X[:5]), target[:5])}
    fits_alike(members(2, outputs), given, tensors, loss=loss, class_weight={1: 3.0})


class Embeds(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes, self.numbers = nn.Embedding(5, 1), nn.Linear(2, 1)

    def forward(self, codes, numbers):
        return self.codes(codes) + self.numbers(numbers)


@each_engine
@pytest.mark.parametrize("columns", [["fare", "alone"], ["age", "alone"]], ids=["floats", "counts"])
def test_codes_and_numbers_side_by_side(device, engine, columns):
    x = {"numbers": TABLE[columns], "codes": TABLE["age"].astype("int8")}
    given = {"x": x, "y": Y[:, None], "sample_weight": TABLE["age"].set_axis(range(15, -1, -1))}
    x = torch.tensor(X[:, 1]).long(), floats(TABLE[columns].to_numpy(float))
    tensors = {"x": x, "y": floats(Y[:, None]), "sample_weight": floats(X[:, 1])}
    options = {"loss": binary_cross_entropy_with_logits, "engine": engine, "folds": TABLE["alone"]}
    fits_alike([Embeds() for _ in range(4)], given, tensors, device, **options)


def test_whole_numbers_in_training_do_not_round_later_floats():
    x, y = X.round().astype(int), torch.tensor(Y)
    given = {"x": x, "y": Y, "validation": (X, Y)}
    tensors = {"x": floats(x), "y": y, "validation": (floats(X), y)}
    ensemble = fits_alike(members(), given, tensors, loss=cross_entropy)
    torch.testing.assert_close(ensemble(X), ensemble(floats(X)))


@pytest.mark.parametrize("names", [list(TABLE), [2, 0, 1]], ids=["names", "numbers"])
def test_columns_are_remembered(names):
    table = TABLE.set_axis(names, axis=1)
    turned, y = table[names[::-1]], torch.tensor(Y)
    given = {"x": table, "y": Y, "validation": (turned, Y)}
    tensors = {"x": floats(X), "y": y, "validation": (floats(X), y)}
    fits_alike(members(), given, tensors, loss=cross_entropy).save("file.pt")
    twin = copy.deepcopy(loaded := Ensemble.load("file.pt", members(1)[0]))
    fit(loaded, turned, Y, loss=cross_entropy, folds=Y)
    fit(twin, floats(X), y, loss=cross_entropy, folds=Y)
    torch.testing.assert_close(loaded(turned), twin(floats(X)))
    torch.testing.assert_close(loaded.out_of_fold(turned), twin.out_of_fold(floats(X)))
    for other in (table.assign(cabin=1), table.rename(columns={names[0]: "cabin"})):
        refused(loaded, "cabin", other, Y, loss=cross_entropy)
        with pytest.raises(tc.ClinicError, match="cabin"):
            loaded.predict(other)


def test_a_refused_table_is_not_remembered():
    refused(
        ensemble := Ensemble(members()), "label", TABLE.iloc[:, ::-1], Y + 7, loss=cross_entropy
    )
    fit(ensemble, TABLE, Y, loss=cross_entropy)
    torch.testing.assert_close(ensemble(TABLE), ensemble(floats(X)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": TABLE.assign(age="old")}, "age"),
        ({"x": TABLE.astype({"age": str})}, "age"),
        ({"x": TABLE.astype({"age": "category"})}, "age"),
        ({"x": TABLE.assign(age=pd.Timestamp(0))}, "age"),
        ({"x": TABLE.assign(age=pd.Timedelta(1))}, "age"),
        ({"x": TABLE.assign(age=pd.array([None, 1] * 8, "Int64"))}, "missing"),
        ({"x": TABLE.assign(age=[np.nan, 1] * 8)}, "missing"),
        ({"x": TABLE.astype({"age": str}).to_numpy()}, "astype"),
        ({"x": np.ma.masked_equal(X, 4)}, "missing|mask"),
        ({"y": pd.Series(Y, dtype="category")}, "categor"),
        ({"y": np.array(["no", "yes"])[Y]}, "encode"),
        ({"y": Y[1:]}, "15"),
        ({"y": Y + 0.5}, "label|whole|dtype"),
        ({"y": Y - 1}, "label"),
    ],
)
def test_what_is_not_numbers_is_refused(change, words):
    refused(Ensemble(members()), words, **{"x": TABLE, "y": Y} | change, loss=cross_entropy)


def test_a_series_is_not_broadcast_against_a_column():
    refused(Ensemble(members(4, 1)), "broadcast|pair", TABLE, pd.Series(Y), loss=mse_loss)


class Pair(nn.Linear):
    def forward(self, first, second):
        return super().forward(first + 2 * second)


def test_columns_are_matched_by_name_in_a_tuple_a_row_and_the_targets():
    table = pd.DataFrame(torch.randn(9, 3).numpy(), columns=list("abc"))
    turned, options = table[list("cab")], {"loss": nn.MSELoss(), "lr": 0.1, "epochs": 1}
    ensemble = tc.ensemble.Ensemble([Pair(3, 3)])
    history = ensemble.fit((table, table), table, validation=((table, turned), turned), **options)
    wanted = ensemble.member(0)(*[values := torch.tensor(table.to_numpy())] * 2).detach()
    assert history.best_loss.item() == pytest.approx((wanted - values).square().mean().item())
    torch.testing.assert_close(ensemble.predict((turned, table)).mean, wanted)
    torch.testing.assert_close(ensemble((turned.iloc[0], turned.iloc[0]))[0], wanted[0])


def test_a_mixed_tables_values_and_a_column_of_labels():
    table = pd.DataFrame({"age": np.linspace(0, 1, 8), "adult": [True, False] * 4, "y": [0, 1] * 4})
    member, options = nn.Linear(2, 2), {"loss": nn.CrossEntropyLoss(), "lr": 0.1, "shuffle": False}
    x, trained = table[["age", "adult"]], [tc.ensemble.Ensemble([member]) for _ in range(2)]
    trained[0].fit(x.to_numpy(), table[["y"]], epochs=2, **options)
    trained[1].fit(x, table["y"], epochs=2, sample_weight=np.full(8, 1e308), **options)
    torch.testing.assert_close(*(each.state_dict() for each in trained))
