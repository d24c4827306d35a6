"""Cases for the random operators. The parameters cover each branch of their samplers."""

import numpy as np
from export.draws import case

# For each distribution, each parameter's attribute and some of its values.
CLASSIC = {
    "uniform": {"low": (-2, 0.5), "high": (1, 7)},
    "normal": {"loc": (-3, 40), "scale": (0.1, 5)},
    "gamma": {"alpha": (0.2, 0.9, 1, 2.5, 300), "beta": (0.5, 3)},
    "exponential": {"lam": (0.2, 6)},
    "poisson": {"lam": (0.3, 4, 9.9, 10, 25, 3000)},
    "negative_binomial": {"k": (1, 6), "p": (0.1, 0.7)},
    "generalized_negative_binomial": {"mu": (2, 60), "alpha": (0, 0.3, 2)},
}
NUMPY = {
    **{name + end: CLASSIC[name] for name in ("uniform", "normal") for end in ("", "_n")},
    **dict.fromkeys(("gumbel", "logistic"), CLASSIC["normal"]),
    **{name: {"a": (0.7, 3)} for name in ("pareto", "powerd", "weibull")},
    **{name: {"scale": (0.2, 6)} for name in ("exponential", "rayleigh")},
    "gamma": {"shape": (0.4, 1.5, 20), "scale": (0.5, 3)},
}
SHAPE = (25, 40)


def among(r, values, *shape):
    return r.generator.choice(np.float32(values), shape)


@case(*(f"_random_{name}{end}" for name in CLASSIC for end in ("", "_like")))
def with_fixed_parameters(r, op):
    parameters = CLASSIC[op.removeprefix("_random_").removesuffix("_like")]
    attrs = {key: r.pick(*values) for key, values in parameters.items()}
    if op.endswith("_like"):
        return [r.normal(*SHAPE)], attrs
    return [], {**attrs, "shape": SHAPE, "dtype": r.maybe("float64")}


@case(*(f"_sample_{name}" for name in CLASSIC))
def with_arrays(r, op):
    shape, each = r.pick((SHAPE, None), ((30,), (7, 5)))
    arrays = [among(r, values, *shape) for values in CLASSIC[op.removeprefix("_sample_")].values()]
    return arrays, {"shape": each, "dtype": r.maybe("float32")}


@case(*(f"_npi_{name}" for name in NUMPY))
def of_numpy(r, op):
    parameters = NUMPY[op.removeprefix("_npi_")]
    attrs = {key: r.pick("None", r.pick(*values)) for key, values in parameters.items()}
    arrays = [
        among(r, values, *SHAPE) for key, values in parameters.items() if attrs[key] == "None"
    ]
    attrs["size"] = r.maybe((2,) if op.endswith("_n") else (2, *SHAPE)) if arrays else SHAPE
    has_dtype = op.startswith(("_npi_uniform", "_npi_normal", "_npi_gamma"))
    return arrays, {**attrs, "dtype": r.maybe("float32") if has_dtype else None}


@case("_npi_bernoulli")
def bernoulli(r, op):
    key, value = r.pick("prob", "logit"), r.pick("None", 0.3)
    attrs = {"prob": "None", "logit": "None", key: value, "is_logit": key == "logit"}
    arrays = [r.uniform(0, 1, *SHAPE)] * (value == "None")
    return arrays, {**attrs, "size": SHAPE, "dtype": r.maybe("int32")}


@case("_random_randint")
def randint(r, op):
    return [], {"low": -2, "high": r.pick(3, 1000), "shape": SHAPE, "dtype": r.maybe("int64")}


@case("_sample_multinomial")
def multinomial(r, op):
    shape, each = r.pick((SHAPE, None), ((), SHAPE), ((20,), (50,)))
    chances = r.generator.dirichlet([0.5] * 6, shape).astype("float32")
    return [chances], {"shape": each, "get_prob": r.flag(), "dtype": r.maybe("float32")}


@case("_shuffle")
def shuffle(r, op):
    return [r.normal(*r.pick((1000,), (1000, 1)))], {}


@case("Dropout")
def dropout(r, op):
    attrs = {"p": r.maybe(0.2), "mode": r.maybe("training", "always"), "axes": r.maybe((1,))}
    return [r.normal(1000, 1 if attrs["axes"] else 2)], attrs
