import pyarrow as pa
import pytest
from pyarrow import feather


@pytest.fixture(params=["csv", "parquet", "feather", "arrow table", "frame"])
def save_table(request, tmp_path):
    """Return a function that converts a data frame to each table container in turn."""

    def save_table(frame, name="t", index=False):
        path = tmp_path / f"{name}.{request.param}"
        if request.param == "frame":
            return frame
        if request.param == "arrow table":
            return pa.Table.from_pandas(frame)
        if request.param == "csv":
            frame.to_csv(path, index=index)
        elif request.param == "parquet":
            frame.to_parquet(path, row_group_size=25)
        else:
            feather.write_feather(pa.Table.from_pandas(frame), path, chunksize=25)
        return path

    save_table.form = request.param
    return save_table
