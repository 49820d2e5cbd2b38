import pytest
from etils import epath

from meshmae_preprocess.cli.batch_job import BatchInput, BatchJob
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.output_directory import OutputDirectory


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    for name in ("a.obj", "b.obj", "=c.obj", "other/a.obj"):
        (tmp_path / name).touch()


def run_job(directory, labels, model="A"):
    """Writes a table of `labels`, by input path. An input whose label is None fails."""
    with OutputDirectory(epath.Path(directory / "out"), "predict", model) as output:
        job = BatchJob([BatchInput(path, path, "") for path in labels], output, (), ["table.csv"])
        results = [label or InputError("corrupt") for label in labels.values()]
        rows = {batch_input.name: [label] for batch_input, label in job.iterate_successes(results)}
        job.write_table("table.csv", ("file", "label"), rows)
    return (directory / "out/table.csv").read_text().splitlines()[1:]


def test_write_table_merges_the_rows_of_several_calls(tmp_path):
    assert run_job(tmp_path, {"b.obj": "1", "=c.obj": "2"}) == ["b.obj,1", "'=c.obj,2"]
    assert run_job(tmp_path, {"a.obj": "3", "./b.obj": "4"}) == ["'=c.obj,2", "a.obj,3", "./b.obj,4"]


def test_write_table_keeps_earlier_rows_when_inputs_fail(tmp_path):
    run_job(tmp_path, {"a.obj": "1", "b.obj": "2"})
    assert run_job(tmp_path, {"typo.obj": None}) == ["a.obj,1", "b.obj,2"]
    assert run_job(tmp_path, {"a.obj": None, "b.obj": None}, model="B") == ["a.obj,1", "b.obj,2"]
    assert run_job(tmp_path, {"a.obj": None, "b.obj": "3"}) == ["a.obj,1", "b.obj,3"]


def test_write_table_never_mixes_two_models(tmp_path):
    run_job(tmp_path, {"a.obj": "1", "b.obj": "2"})
    assert run_job(tmp_path, {"a.obj": None, "b.obj": "3"}, model="B") == ["b.obj,3"]


def test_batch_job_distinguishes_equal_names_from_two_working_directories(tmp_path, monkeypatch):
    run_job(tmp_path, {"a.obj": "1"})
    monkeypatch.chdir("other")
    assert run_job(tmp_path, {"a.obj": "2"}) == ["a.obj,1", f"{tmp_path}/other/a.obj,2"]


def test_batch_job_lists_failures_until_they_succeed_or_are_gone(tmp_path):
    run_job(tmp_path, {"a.obj": None, "b.obj": "1", "typo.obj": None})
    run_job(tmp_path, {"b.obj": None})
    assert (tmp_path / "out/failures.tsv").read_text() == "file\tcause\na.obj\tcorrupt\nb.obj\tcorrupt\n"
    run_job(tmp_path, {"a.obj": "1", "b.obj": "1"})
    assert (tmp_path / "out/failures.tsv").read_text() == "file\tcause\n"


def test_write_table_reports_the_number_of_earlier_rows(tmp_path, caplog):
    run_job(tmp_path, {"a.obj": "1", "b.obj": "2"})
    run_job(tmp_path, {"b.obj": "3"})
    assert caplog.messages == [f"{tmp_path}/out/table.csv keeps 1 row of earlier calls"]
