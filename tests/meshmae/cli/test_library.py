import csv
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

import meshmae_jax
from helpers import run_command
from meshmae_jax import cli
from meshmae_jax.cli import library as library_commands
from meshmae_preprocess import Mesh, read_mesh, write_mesh

MARKUP = "<img src=x onerror=document.title='injected'>$data"
CELL = f"</script><!--{MARKUP}"


def read_rows(path):
    return list(csv.reader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def library(meshes, tmp_path_factory):
    """Twelve shapes in three directories, and a rotated copy of one under a name that is markup."""
    directory = tmp_path_factory.mktemp("library")
    for name in ("chair", "lamp", "mug"):
        (directory / name).mkdir()
        for path in (meshes / name).rglob("*.[op]??"):
            shutil.copy(path, directory / name)
    vertices, faces = read_mesh(directory / "mug/mug_001.ply")
    write_mesh(directory / f"mug/{MARKUP}.obj", Mesh(7 * vertices @ Rotation.random(rng=0).as_matrix(), faces))
    return directory


@pytest.fixture(scope="module")
def explored(pretrained, library, tmp_path_factory):
    directory = tmp_path_factory.mktemp("explored")
    with (directory / "table.csv").open("w", newline="") as file:
        rows = [(path.name, index, CELL) for index, path in enumerate(sorted(library.glob("*/*_00?.*")))]
        csv.writer(file).writerows([("file", "mass", MARKUP), *rows])
    flags = "--table", directory / "table.csv", "--out", directory / "out"
    assert run_command(cli.main, "explore", pretrained, library, *flags) == 0
    return directory / "out"


def test_search_ranks_by_cosine_distance_and_keeps_earlier_queries(pretrained, library, meshes, tmp_path):
    queries, paths = [meshes / "vase/test/vase_003.ply", library / "mug/mug_000.obj"], sorted(library.glob("*/*"))
    for query in queries:
        assert (
            run_command(cli.main, "search", pretrained, library, "--query", query, "--top-k", 3, "--out", tmp_path) == 0
        )
    embeddings = meshmae_jax.load(pretrained).embed([*queries, *paths])
    distances = cdist(embeddings[:2], embeddings[2:], "cosine")
    header, *rows = read_rows(tmp_path / "neighbors.csv")
    assert header == ["query", "rank", "file", "distance"]
    assert [row[:3] for row in rows] == [
        [str(query), str(rank), str(paths[index])]
        for query, query_distances in zip(queries, distances, strict=True)
        for rank, index in enumerate(query_distances.argsort()[:3], 1)
    ]
    np.testing.assert_allclose([float(row[3]) for row in rows], np.sort(distances)[:, :3].ravel(), atol=1e-5)
    assert np.array(Image.open(tmp_path / "vase_003.png"))[:150, -150:].std() > 10  # the last result is drawn


def test_commands_continue_past_a_corrupt_library_file(pretrained, library, tmp_path, caplog):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/corrupt.obj").write_text("v 1 2")
    query = shutil.copy(library / "mug/mug_000.obj", tmp_path / "library")
    arguments = pretrained, tmp_path / "library"
    assert run_command(cli.main, "search", *arguments, "--query", query, "--out", tmp_path / "found") == 0
    assert "corrupt.obj" in caplog.text and len(read_rows(tmp_path / "found/neighbors.csv")) == 2
    assert run_command(cli.main, "explore", *arguments, "--out", tmp_path / "page") == 1
    assert "corrupt.obj" in (tmp_path / "page/failures.tsv").read_text()
    assert '"names":["mug_000.obj"]' in (tmp_path / "page/index.html").read_text()


def test_explore_rejects_a_library_above_its_limit(pretrained, library, tmp_path, monkeypatch):
    monkeypatch.setattr(library_commands, "MAX_EXPLORED_MESHES", 12)
    assert "at most 12" in run_command(cli.main, "explore", pretrained, library, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_explore_lists_only_the_copy(explored, library):
    header, *rows = read_rows(explored / "duplicates.csv")
    assert header == ["group", "file"]
    assert sorted(rows) == [["1", f"{library}/mug/{name}"] for name in (f"{MARKUP}.obj", "mug_001.ply")]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_page_works_offline_and_shows_names_and_cells_as_text(explored):
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        expect.set_options(timeout=60_000)
        page.goto((explored / "index.html").as_uri())
        expect(page.locator("#legend button")).to_have_text(["chair (4)", "lamp (4)", "mug (5)"])

        page.click("#legend button:has-text('lamp')")
        page.wait_for_function("new Set([...tiles.children].map((tile) => tile.style.borderColor)).size === 1")
        box = page.locator("#tiles img").first.bounding_box()
        page.mouse.click(box["x"] + 30, box["y"] + 30)
        expect(page.locator("#panel h2").first).to_contain_text("lamp/lamp_")
        expect(page.locator("#panel .cards button")).to_have_count(12)
        expect(page.locator("#panel dd").last).to_have_text(CELL)
        assert page.locator("#panel > img").evaluate("(image) => image.decode().then(() => image.naturalWidth)") > 100

        get_width = "(({ start, end }) => end - start)(Bokeh.documents[0].get_model_by_name('map').x_range)"
        width = page.evaluate(get_width)
        page.mouse.wheel(0, -300)
        page.wait_for_function(f"{get_width} < {0.9 * width}")
        page.select_option("#coloring", label=MARKUP)
        expect(page.locator("#legend button")).to_have_text([f"{CELL} (12)", "(none) (1)"])
        page.click("#duplicates")
        expect(page.locator("#panel .cards")).to_contain_text(f"mug/{MARKUP}.obj")
        assert page.title().endswith(" (13)") and not errors
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
