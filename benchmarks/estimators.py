"""The two estimators beside scikit-learn's own, on data that ships with it or with the course.

    python benchmarks/estimators.py [NAME ...]

Every model has its defaults, and sees the same five folds, taking turns. The rival networks are
helped: their inputs and targets are scaled, they may run for 1,000 epochs, and each is shown
with or without early stopping, whichever scores better. The bag of ten uses every core. None of
these data sets played a part in choosing the estimators' defaults.
"""

import sys
import time
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from sklearn import datasets, ensemble, metrics, neural_network
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import torchclinic as tc


def titanic() -> tuple[np.ndarray, np.ndarray]:
    import pandas as pd

    table = tc.course.titanic()
    columns = table[["Pclass", "Sex", "Age", "SibSp", "Parch", "Fare", "Embarked"]]
    x = pd.get_dummies(columns.fillna({"Age": table["Age"].median()}))
    return x.to_numpy(float), table["Survived"].to_numpy()


def fashion() -> tuple[np.ndarray, np.ndarray]:
    split = tc.course.images("fashion-mnist-small").train.take(3000)
    return torch.nn.functional.avg_pool2d(split.x, 2).flatten(1).numpy(), split.y.numpy()


CLASSES = {
    "wine": lambda: datasets.load_wine(return_X_y=True),
    "breast cancer": lambda: datasets.load_breast_cancer(return_X_y=True),
    "Titanic": titanic,
    "digits": lambda: datasets.load_digits(return_X_y=True),
    "Fashion-MNIST": fashion,
}
NUMBERS = {
    "diabetes": lambda: datasets.load_diabetes(return_X_y=True),
    "Friedman 1": lambda: datasets.make_friedman1(2000, noise=1, random_state=0),
}


def models(kind: str) -> dict[tuple[str, bool], Any]:
    """By name, and by whether the rival stops early."""

    def scaled(model: Any) -> Any:
        model = make_pipeline(StandardScaler(), model)
        is_regressor = kind == "Regressor"
        return (
            TransformedTargetRegressor(model, transformer=StandardScaler())
            if is_regressor
            else model
        )

    found = {(f"Ensemble{kind}", True): getattr(tc.ensemble, f"Ensemble{kind}")(random_state=0)}
    for early in (False, True):
        one = getattr(neural_network, f"MLP{kind}")(
            max_iter=1000, early_stopping=early, random_state=0
        )
        bag = getattr(ensemble, f"Bagging{kind}")(one, 10, n_jobs=-1, random_state=0)
        found |= {(f"MLP{kind}", early): scaled(one), ("bagged", early): scaled(bag)}
    return found | {
        ("boosting", False): getattr(ensemble, f"HistGradientBoosting{kind}")(random_state=0)
    }


def compare(name: str) -> None:
    is_classes = name in CLASSES
    x, y = (CLASSES | NUMBERS)[name]()
    candidates, results = models("Classifier" if is_classes else "Regressor"), defaultdict(list)
    folds = (StratifiedKFold if is_classes else KFold)(5, shuffle=True, random_state=0)
    covered = []
    for train, test in folds.split(x, y):
        for key, model in candidates.items():
            start = time.perf_counter()
            model.fit(x[train], y[train])
            seconds = time.perf_counter() - start
            if is_classes:
                loss = metrics.log_loss(y[test], model.predict_proba(x[test]))
            else:
                loss = metrics.root_mean_squared_error(y[test], model.predict(x[test]))
            results[key].append((model.score(x[test], y[test]), loss, seconds))
            if key[0] == "EnsembleRegressor":
                mean, deviation = model.predict(x[test], return_std=True)
                covered += list(abs(y[test] - mean) <= 1.96 * deviation)
    measures = "accuracy, log loss" if is_classes else "R2, RMSE"
    print(f"{name}, {x.shape[0]:,} x {x.shape[1]}: {measures}")
    for label in dict.fromkeys(label for label, _ in results):
        key = max((k for k in results if k[0] == label), key=lambda k: np.mean(results[k], 0)[0])
        scores, losses, seconds = np.transpose(results[key])
        print(
            f"  {label:<20}{scores.mean():.3f} (+-{scores.std(ddof=1) / 5**0.5:.3f}) "
            f"{losses.mean():7.3f} {np.median(seconds):6.2f} s{', stops early' * key[1]}",
            flush=True,
        )
    if covered:
        print(f"  {np.mean(covered):.1%} of the true values are within 1.96 deviations")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or [*CLASSES, *NUMBERS]:
        compare(name)
