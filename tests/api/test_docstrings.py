"""Every public function and method has a current docstring whose example runs."""

import ast
import doctest
import inspect
import re
import shutil
import textwrap
from dataclasses import MISSING, fields

import numpy as np
import pandas as pd
import pytest

import patchfold as pf
from patchfold import parameters
from patchfold.landmark.model import Model
from patchfold.landmark.out_of_sample import MAPPER_BUILDERS
from patchfold.landmark.selection import tuning
from patchfold.landmark.settings import METHODS, SAMPLING_METHODS, SCALES, SEARCH_BACKENDS, Settings
from patchfold.pipeline.execution.resources import Resources
from patchfold.storage.exports.anndata_export import DEFAULT_KEY
from scripts.reference_docs import find_documented_objects, update_docstrings

ROWS = np.random.default_rng(0).normal(size=(600, 4))
CLASSES = (pf.Store, pf.LandmarkEmbedding)
FUNCTIONS = {name: getattr(pf, name) for name in pf.__all__ if inspect.isfunction(getattr(pf, name))} | {
    f"{kind.__name__}.{name}": member
    for kind in CLASSES
    for name, member in vars(kind).items()
    if inspect.isfunction(member) and not name.startswith(("_", "set_"))
}
FUNCTIONS |= {
    f"Model.{name}": getattr(Model, name) for name in ("transform", "novelty", "predict", "inverse_transform")
}
DOCUMENTED_OBJECTS = FUNCTIONS | {kind.__name__: kind for kind in CLASSES}
#: #: The parameters with a default that may be passed by position.
POSITIONAL_PARAMETERS = {
    "keys",
    "batch_id",
    "refit",
    "output",
    "out",
    "version",
    "y",
    "n_neighbors",
    "input_features",
}


@pytest.fixture(scope="module")
def example_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("examples") / "map.zarr"
    return pf.embed(ROWS[:500], path, method="pca", y=np.where(ROWS[:500, 0] > 0, "high", "low"))


@pytest.mark.parametrize("name", DOCUMENTED_OBJECTS)
def test_docstring_example_runs(name, example_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {
        "np": np,
        "pf": pf,
        "rows": ROWS,
        "store": pf.open(shutil.copytree(example_store, "map.zarr")),
    }
    example = doctest.DocTestParser().get_doctest(DOCUMENTED_OBJECTS[name].__doc__, namespace, name, None, 0)
    failure_count, attempt_count = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempt_count and not failure_count


@pytest.mark.parametrize("name", FUNCTIONS)
def test_parameters_are_explicit_typed_and_described(name):
    docstring, signature = inspect.getdoc(FUNCTIONS[name]), inspect.signature(FUNCTIONS[name])
    declared = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    assert "Returns\n-------" in docstring and signature.return_annotation is not signature.empty
    for parameter in declared:
        assert (
            parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            and parameter.annotation is not parameter.empty
        )
        assert (
            parameter.kind is parameter.KEYWORD_ONLY
            or parameter.default is parameter.empty
            or parameter.name in POSITIONAL_PARAMETERS
        )
        assert f"\n{parameter.name} : " in docstring


def test_signatures_have_all_parameters_and_defaults():
    for function in (pf.embed, pf.estimate):
        declared = inspect.signature(function).parameters
        table = (
            parameters.MODEL_PARAMETERS
            | parameters.INPUT_PARAMETERS
            | parameters.ROW_PARAMETERS
            | parameters.RUN_PARAMETERS
        )
        for name in table.keys() - {"output", "with_model"}:
            assert repr(declared[name].default) == repr(table[name].default)
    for function in (pf.Store.apply, pf.Store.append, pf.tune):
        assert (
            parameters.INPUT_PARAMETERS.keys() - {"schema", "missing_values"}
            <= inspect.signature(function).parameters.keys()
        )


def test_parameter_tables_match_library():
    defaults = {entry.name: None if entry.default is MISSING else entry.default for entry in fields(Settings)}
    assert {
        name: parameters.get_default(name) for name in (*parameters.MODEL_PARAMETERS, "schema")
    } == defaults
    assert pf.LandmarkEmbedding().get_params().items() >= defaults.items()
    assert all(
        parameters.get_default(entry.name, "tune") == entry.default for entry in fields(tuning.TuningSettings)
    )
    assert (
        Resources(memory=parameters.get_parameter("memory").default_description.strip("`")).memory_bytes
        == Resources().memory_bytes
    )
    assert parameters.get_parameter("key", "export").default_description == f"`{DEFAULT_KEY}`"
    choices = {
        "method": METHODS,
        "out_of_sample": MAPPER_BUILDERS,
        "scale": SCALES,
        "search": SEARCH_BACKENDS,
        "sampling": SAMPLING_METHODS,
    }
    for name, table in choices.items():
        assert set(re.findall("`(.*?)`", parameters.get_parameter(name).description)) == set(table)
    for name, table in {"by": tuning.N_NEIGHBORS_CRITERIA, "d_by": tuning.N_COMPONENTS_CRITERIA}.items():
        assert re.findall("`(.*?)`", parameters.get_parameter(name, "tune").description) == list(table)


@pytest.mark.parametrize("name", [*FUNCTIONS, "LandmarkEmbedding"])
def test_source_text_documents_every_parameter(name):
    target = DOCUMENTED_OBJECTS[name]
    docstring = ast.get_docstring(ast.parse(textwrap.dedent(inspect.getsource(target))).body[0])
    documented = re.findall(r"^(\w+) : ", docstring, re.MULTILINE)
    assert inspect.signature(target).parameters.keys() - {"self"} <= set(documented)


def test_parameters_sections_are_current():
    for path, targets in find_documented_objects().items():
        source = path.read_text(encoding="utf-8")
        assert update_docstrings(source, targets) == source, "Run: python -m scripts.reference_docs"


def test_generator_restores_stale_section():
    path, targets = next(item for item in find_documented_objects().items() if pf.embed in item[1])
    source = path.read_text(encoding="utf-8")
    stale_source = source.replace(parameters.get_parameter("workers").description, "Outdated.")
    assert stale_source != source == update_docstrings(stale_source, targets)


def test_estimate_has_parameters_of_embed(tmp_path):
    assert inspect.signature(pf.estimate).parameters == inspect.signature(pf.embed).parameters
    table = pd.DataFrame(ROWS, columns=list("abcd"))
    assert pf.estimate(source=table, output=tmp_path / "plan.zarr", columns=["a", "b", "c"])["features"] == 3
    with pytest.raises(TypeError, match=r"Unknown keyword 'n_component'.*n_components"):
        pf.estimate(ROWS, tmp_path / "plan.zarr", n_component=3)
