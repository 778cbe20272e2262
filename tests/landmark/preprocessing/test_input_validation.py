"""Conversion of input rows, and matching of their columns by name."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

from patchfold.errors import DataWarning, PatchfoldError
from patchfold.landmark.preprocessing.input_validation import match_names, to_feature_matrix, to_numeric_array

EXPECTED = [[1, np.nan], [0, 4]]


@pytest.mark.parametrize(
    "data",
    [
        [[1, None], [0, 4]],
        np.ma.masked_equal([[1, -9], [0, 4]], -9),
        sparse.csr_matrix(EXPECTED),
        pd.DataFrame({"a": [True, False], "b": pd.array([None, 4], "Int64")}),
    ],
)
def test_null_values_convert_to_nan(data):
    np.testing.assert_array_equal(to_numeric_array(data), EXPECTED)


@pytest.mark.parametrize(
    ("data", "message"), [([[1], [1, 2]], "one length"), ([["a"]], "numbers"), ([[1j]], "Complex")]
)
def test_ragged_or_non_real_input_raises(data, message):
    with pytest.raises(PatchfoldError, match=message):
        to_numeric_array(data)


def test_name_matching_ignores_case_and_padding_unless_ambiguous():
    assert match_names(["Temp", "co", "Co", "no"], [" temp", "Co", "co", "NO", "No"]) == [0, 2, 1, -1]


@pytest.mark.parametrize("make_table", [pd.DataFrame, pa.table])
def test_vector_column_expands_to_one_feature_per_element(make_table):
    data = make_table({"note": ["x", "y"], "v": [[1.0, 2.0], None], "AGE": [30, 40]})
    with pytest.warns(DataWarning, match="Missing feature 'size'"):
        matrix = to_feature_matrix(
            data, 4, ["v[0]", "v[1]", "size", "age"], lambda is_missing: is_missing.sum() == 1
        )
    np.testing.assert_array_equal(matrix, [[1, 2, np.nan, 30], [np.nan, np.nan, np.nan, 40]])
