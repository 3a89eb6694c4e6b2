"""The scikit-learn estimators, used as docs/estimators.md describes them."""

import copy
import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import check_estimator
from torch import nn

import torchclinic as tc

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
SMALL = {"n_members": 3, "hidden_layer_sizes": (16,), "max_epochs": 30, "random_state": 0}
X = np.random.default_rng(0).normal(size=(200, 3))
NOISE = np.random.default_rng(1).normal(size=200)
Y = X[:, 0] - X[:, 1]
LABELS = (Y > 0).astype(int)


def classifier(module=None, **settings):
    return tc.ensemble.EnsembleClassifier(module, **SMALL | settings)


def regressor(module=None, **settings):
    return tc.ensemble.EnsembleRegressor(module, **SMALL | settings)


def answers(model, x=X):
    return getattr(model, "predict_proba", model.predict)(x)


both = pytest.mark.parametrize("make", [classifier, regressor])


@pytest.mark.slow
@both
def test_scikit_learns_checks(make):
    reason = "a repeated row changes the batches and the held-out rows"
    expected = {f"check_sample_weight_equivalence_on_{k}_data": reason for k in ("dense", "sparse")}
    model = make(n_members=2, max_epochs=15, lr=0.03)
    results = check_estimator(model, expected_failed_checks=expected, on_fail=None, on_skip=None)
    assert not [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]


@pytest.mark.slow
def test_a_pipeline_on_the_titanic():
    table = tc.course.titanic()
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["Sex", "Pclass", "Embarked"]),
        (SimpleImputer(), ["Age", "Fare", "SibSp"]),
    )
    model = make_pipeline(columns, classifier())
    assert cross_val_score(model, table, table["Survived"], cv=3).mean() > 0.78


@both
def test_a_grid_search_over_numpy_numbers(make):
    grid = {"lr": np.array([1e-7, 0.03]), "n_members": np.array([2]), "batch_size": np.array([32])}
    search = GridSearchCV(make(max_epochs=np.int64(10)), grid, cv=2, error_score="raise")
    assert search.fit(X, LABELS).best_params_["lr"] == 0.03


@both
def test_copies_and_refits_answer_alike(make):
    model = make(dropout=0.2, max_epochs=5).fit(X, LABELS)
    expected = answers(model)
    joblib.dump(model, "model.joblib")
    copies = [joblib.load("model.joblib"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
    copies += [clone(model).fit(X, LABELS), model.fit(X[:, :2], 1 - LABELS).fit(X, LABELS)]
    for other in copies:
        np.testing.assert_array_equal(answers(other), expected)


@both
@pytest.mark.parametrize("seed", [int, np.random.RandomState, np.random.seed])
def test_random_state_alone_decides(make, seed):
    found = []
    for index, number in enumerate([1, 1, 2]):
        state = torch.manual_seed(index).get_state()
        model = make(random_state=seed(number), dropout=0.2, max_epochs=3).fit(X, LABELS)
        found.append(answers(model))
        assert torch.equal(torch.get_rng_state(), state)
    assert np.array_equal(found[0], found[1]) and not np.allclose(found[0], found[2])


def test_string_labels_and_tables():
    table = pd.DataFrame(X, columns=list("abc")).assign(d=X[:, 2] > 0, e=pd.array([1, 2] * 100))
    names = pd.Series(np.select([Y > 0.7, Y < -0.7], ["high", "low"], "between"), dtype="category")
    model = classifier().fit(table, names)
    assert list(model.classes_) == ["between", "high", "low"] and model.score(table, names) > 0.9
    assert (model.classes_[model.predict_proba(table).argmax(1)] == model.predict(table)).all()
    with pytest.raises(ValueError, match="feature names"):
        model.predict(table[list("edcba")])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("scale", "shift"), [(1e-12, 0), (1e12, 0), (1, 1.7e9)])
def test_units_do_not_matter(dtype, scale, shift):
    torch.set_default_dtype(dtype)
    x, y = np.c_[X, np.ones(200)] * scale + shift, (Y + 0.3 * NOISE) * scale + shift
    model = regressor().fit(x, y)
    assert model.score(x, y) > 0.9
    assert 0.2 < model.predict(x, return_std=True)[1].mean() / scale < 0.5


def test_a_constant_target_is_predicted_in_any_units():
    found = regressor().fit(X, np.full(200, 1e-6)).predict(X)
    np.testing.assert_allclose(found, 1e-6, rtol=0.05)


@both
def test_sparse_and_dense_inputs_may_be_mixed(make):
    x = X + np.array([100, 0, 0])
    expected = answers(make(max_epochs=5).fit(x, LABELS), x)
    model = make(max_epochs=5).fit(sparse.csr_matrix(x), LABELS)
    for given in (x, sparse.csc_array(x)):
        np.testing.assert_allclose(answers(model, given), expected, atol=1e-6)


@pytest.mark.parametrize("rows", [2, 3, 5, 11])
def test_tiny_data(rows):
    x, labels = np.arange(rows)[:, None], np.arange(rows) >= rows / 2
    assert list(classifier(n_members=10).fit(x, labels).predict(x[[0, -1]])) == [False, True]
    mean, deviation = regressor(n_members=10).fit(x, x[:, 0]).predict(x, return_std=True)
    assert mean[0] < mean[-1] and np.isfinite(deviation).all()


@pytest.mark.parametrize("count", [1, 3])
def test_a_rare_class_is_learnt(count):
    x, labels = X.copy(), LABELS.copy()
    x[:count, 2], labels[:count] = 10, 2
    model = classifier(n_members=10, class_weight="balanced").fit(x, labels)
    assert (model.predict(x[:count]) == 2).all() and model.score(x, labels) > 0.9


def test_each_target_has_its_own_scale_and_deviation():
    y = np.c_[Y + 0.3 * NOISE, 1000 * (X[:, 2] + NOISE[::-1]), np.full(200, 7)]
    model = regressor(n_members=10).fit(X, y)
    mean, deviation = model.predict(X, return_std=True)
    np.testing.assert_allclose(model.noise_std_[:2], [0.3, 1000], rtol=0.25)
    np.testing.assert_allclose(mean[:, 2], 7, atol=0.1)
    outputs = model.ensemble_.eval()(torch.tensor(model.scaler_.transform(X))).detach().numpy()
    members = np.stack([model.target_scaler_.inverse_transform(output) for output in outputs])
    np.testing.assert_allclose(mean, members.mean(0))
    np.testing.assert_allclose(deviation, np.hypot(model.noise_std_, members.std(0)), rtol=0.06)


@pytest.mark.parametrize("members", [1, 3, 13])
def test_the_deviation_covers_new_values(members):
    model = regressor(n_members=members).fit(X, Y + NOISE)
    mean, deviation = model.predict(X, return_std=True)
    assert mean.shape == deviation.shape == (200,)
    assert 0.85 < (abs(Y + NOISE[::-1] - mean) < 2 * deviation).mean() < 1


@both
def test_rows_of_no_weight_are_dropped(make):
    x, y, weights = np.r_[X, X * 1e6], np.r_[LABELS, 1 - LABELS], np.repeat([5.0, 0], 200)
    found = answers(make(max_epochs=5).fit(x, y, sample_weight=weights))
    np.testing.assert_allclose(found, answers(make(max_epochs=5).fit(X, LABELS)), atol=1e-6)


@pytest.mark.parametrize(
    ("class_weight", "weight", "share"),
    [(None, 1, 0.2), ("balanced", 1, 0.5), ({"a": 4}, 1, 0.5), (None, 4, 0.5), ({"a": 4}, 4, 0.8)],
)
def test_weights_set_the_odds(class_weight, weight, share):
    x, y = np.zeros((200, 1)), np.repeat(["b", "a"], [160, 40])
    model = classifier(class_weight=class_weight).fit(x, y, np.where(y == "a", weight, 1))
    assert model.predict_proba(x)[0, 0] == pytest.approx(share, abs=0.05)


def test_rows_of_little_weight_count_little():
    y, weights = np.r_[Y + 0.3 * NOISE, 30 * NOISE], np.repeat([1, 1e-6], 200)
    model = regressor().fit(np.r_[X, X], y, sample_weight=weights)
    assert model.score(X, Y) > 0.9 and model.predict(X, return_std=True)[1].mean() < 0.6


def test_stopping():
    with pytest.warns(ConvergenceWarning, match="max_epochs"):
        regressor(max_epochs=3).fit(X, Y)
    assert regressor(patience=2, max_epochs=100).fit(X, NOISE).n_iter_ < 30
    assert regressor(patience=None).fit(X, NOISE).n_iter_ == 30


def normed(features, outputs):
    return nn.Sequential(nn.Linear(features, 8), nn.BatchNorm1d(8), nn.Linear(8, outputs))


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(1))


class Squeezed(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)

    def forward(self, x):
        return super().forward(x).squeeze()


class Embedded(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.table, self.head = nn.Embedding(6, 4), nn.Linear(features + 3, outputs)

    def forward(self, x):
        return self.head(torch.cat([self.table(x[:, 0].long()), x[:, 1:]], 1))


class WithDefaults(nn.Linear):
    def __init__(self, features=3, outputs=1):
        super().__init__(features, outputs)


@both
@pytest.mark.parametrize("form", ["class", "norm", "lazy", "lazy-made", "squeezed", "defaults"])
def test_your_own_module(make, form):
    forms = {"class": nn.Linear, "norm": normed, "lazy": lazy, "lazy-made": nn.LazyLinear(1)}
    module = (forms | {"squeezed": Squeezed, "defaults": WithDefaults})[form]
    y = LABELS if make is classifier else Y
    # 97 training rows leave a last batch of one.
    model = make(module, lr=0.05, max_epochs=15).fit(X[:108], y[:108])
    model = pickle.loads(pickle.dumps(model))
    assert model.score(X, y) > 0.85
    assert answers(model).shape == ((200, 2) if make is classifier else (200,))
    np.testing.assert_allclose(answers(model, X[:1]), answers(model)[:1])


def test_embeddings():
    x = np.c_[np.arange(200) % 6, NOISE]
    assert classifier(Embedded, scale_inputs=False).fit(x, x[:, 0] % 3).score(x, x[:, 0] % 3) == 1


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
def test_a_module_starts_anew_and_is_left_alone(training):
    fresh, used = normed(3, 1), normed(3, 1)
    used(torch.randn(9, 3) + 5)
    before = copy.deepcopy(used.train(training).state_dict())
    models = [regressor(module, max_epochs=3).fit(X, Y) for module in (fresh, used)]
    np.testing.assert_allclose(answers(models[0]), answers(models[1]))
    torch.testing.assert_close(used.state_dict(), before)


def test_a_function_that_returns_one_network_gives_no_twins():
    network = nn.Linear(3, 1)
    try:
        model = regressor(lambda: network, lr=1e-9, max_epochs=1).fit(X, Y)
    except ValueError as error:
        assert "module" in str(error)
    else:
        assert not torch.allclose(*(model.ensemble_.member(i).weight for i in (0, 1)))


@pytest.mark.filterwarnings("ignore:These members diverged")
def test_diverged_members_give_no_silent_nonsense():
    with pytest.raises((ValueError, RuntimeError), match="lr"):
        regressor(lr=1e200).fit(X, Y)


BAD_SETTINGS = {
    "n_members": [0, 2.5],
    "hidden_layer_sizes": [(0,), (8.5,), "big"],
    "dropout": [-0.1, 1],
    "lr": [-1, np.nan, "fast"],
    "weight_decay": [-1],
    "batch_size": [0, "all"],
    "max_epochs": [0, None],
    "patience": [-1],
    "validation_fraction": [0, 1, 10],
    "scale_inputs": ["no"],
    "class_weight": ["even", {7: 2.0}, {0: -1.0}],
    "device": ["gpu"],
    "module": ["mlp", lambda: 3, lambda: nn.Linear(3, 5), lambda: nn.Linear(9, 2), lazy()],
}


@pytest.mark.parametrize(("name", "value"), [(k, v) for k in BAD_SETTINGS for v in BAD_SETTINGS[k]])
def test_a_bad_setting_is_named_and_changes_nothing(name, value):
    model = classifier(max_epochs=1).fit(X[:, :2], 5 + LABELS)
    expected = model.predict(X[:, :2])
    with pytest.raises(ValueError, match=name):
        model.set_params(**{name: value}).fit(X, LABELS)
    np.testing.assert_array_equal(model.predict(X[:, :2]), expected)


@both
@pytest.mark.parametrize(
    ("x", "y", "weights", "message"),
    [
        (np.where(X > 2, np.nan, X), LABELS, None, "NaN"),
        (X, np.where(Y > 2, np.nan, LABELS), None, "NaN"),
        (pd.DataFrame({"sex": ["f", "m"] * 100}), LABELS, None, "string"),
        (X, LABELS[1:], None, "inconsistent"),
        (X[:1], LABELS[:1], None, "1 sample|one class"),
        (X, LABELS, NOISE, "sample_weight"),
        (X, LABELS, np.zeros(200), "weight"),
    ],
)
def test_bad_input_changes_nothing(make, x, y, weights, message):
    model = make(max_epochs=1).fit(X[:, :2], LABELS)
    expected = answers(model, X[:, :2])
    with pytest.raises(ValueError, match=message):
        model.fit(x, y, sample_weight=weights)
    np.testing.assert_array_equal(answers(model, X[:, :2]), expected)


@pytest.mark.parametrize(("module", "y"), [(Squeezed, np.c_[Y, Y]), (lambda: nn.Linear(3, 2), Y)])
def test_outputs_are_not_broadcast_against_targets(module, y):
    with pytest.raises(ValueError, match="module"):
        regressor(module).fit(X, y)


@both
def test_it_trains_on_the_device_and_is_kept_on_the_cpu(make, device):
    model = make(device=device, max_epochs=8, lr=0.05).fit(X, LABELS, sample_weight=1 + LABELS)
    assert {tensor.device.type for tensor in model.ensemble_.state_dict().values()} == {"cpu"}
    assert pickle.loads(pickle.dumps(model)).score(X, LABELS) > 0.6
