import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from ipykernel.kernelspec import write_kernel_spec

NOTEBOOKS = sorted((Path(__file__).parents[1] / "colab").glob("*.ipynb"))


def count_figures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert all(output.output_type != "error" for output in outputs)
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_to_its_figures(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)

    # The user's own "python3" kernel may belong to another environment.
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    write_kernel_spec(tmp_path / "kernels" / "tested", overrides={"argv": command})
    for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("SVDJAX_QUICK", "1")
    nbclient.execute(notebook, cwd=str(tmp_path), kernel_name="tested", timeout=600)
    assert count_figures(notebook)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_its_figures_and_a_conclusion(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert count_figures(notebook)
    assert notebook.cells[-1].source.startswith("## Conclusion")


def test_all_notebooks_install_in_the_way_that_is_tested():
    assert len({nbformat.read(path, as_version=4).cells[1].source for path in NOTEBOOKS}) == 1
