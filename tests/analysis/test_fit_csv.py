"""`fit --csv` on exported tables."""

import json
import subprocess
import sys

import pytest

import unirank

ROWS = [(10**power, 0.4 + 2 * 10 ** (-0.3 * power)) for power in range(3, 9)]


def write_csv(directory, text):
    (directory / "runs.csv").write_text(text, encoding="utf-8")
    return directory / "runs.csv"


def test_fit_csv_command_imports_no_heavy_library(test_data):
    script = (
        "import sys, atexit; from unirank.cli.app import main; "
        "atexit.register(lambda: print({'torch', 'ray', 'mlflow', 'matplotlib'} & set(sys.modules), file=sys.stderr)); "
        "main()"
    )
    arguments = [
        "--size",
        "max_len",
        "--loss",
        "valid_mean_auc",
        "--where",
        "model=RankMixer",
        "--where",
        "variant=*maxlen*",
    ]
    process = subprocess.run(
        [sys.executable, "-c", script, "fit", "--csv", test_data / "published/runs.csv", *arguments, "--json"],
        capture_output=True,
        text=True,
    )
    result = json.loads(process.stdout)
    assert (result["reliable"], result["runs"], result["loss"]) == (False, 4, "1 − valid_mean_auc")
    assert "gets worse with max_len" in result["reason"]
    assert process.stderr.endswith("set()\n")


def test_fit_csv_reads_spreadsheet_export_with_missing_value(tmp_path):
    lines = [f"{size};{loss:.9f}".replace(".", ",") for size, loss in ROWS]
    path = write_csv(tmp_path, "\ufeffMy runs\r\n\r\nSize;Loss\r\n" + "\r\n".join([*lines, "500;", ""]))
    law = unirank.fit(csv=path, size="size", loss="loss").fits[0].law
    assert law.parameters["alpha"].value == pytest.approx(0.3, abs=1e-4)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("n,loss\n1,0.5\n0,0.4\n", {}, "'n' is 0 in data row 2"),
        ("n,loss\n1,50\n", {"metric": "auc"}, "an AUC lies between 0 and 1"),
        ('n,loss\n"1,000",0.5\n', {}, "decimal"),
        ("n;loss\n1;-1,000\n", {"decimal": ","}, "'loss' is -1 in"),
        ("n,other\n1,0.5\n", {}, "loss"),
        ("n,loss,model\n1,0.5,a\n", {"where": {"model": "b"}}, "No row has model=b"),
        ("n,loss,protocol\n1,0.5,strict\n2,0.4,paper\n", {}, "differ in protocol"),
        ("n,loss\n1,0.5\n", {"data": "n"}, "different columns"),
    ],
)
def test_fit_csv_rejects_invalid_table(tmp_path, text, options, message):
    with pytest.raises(unirank.UniRankError, match=message):
        unirank.fit(csv=write_csv(tmp_path, text), size="n", loss="loss", **options)


def test_fit_repr_shows_formula_without_bootstrap_samples(tmp_path):
    rows = [f"{size},{1 + 5 * size**-0.5}" for size in (10, 30, 100, 300, 1000, 3000, 10_000)]
    (tmp_path / "runs.csv").write_text("\n".join(["size,loss", *rows]))
    [fit] = unirank.fit(csv=tmp_path / "runs.csv", size="size", loss="loss").fits
    assert "size^-0.5" in repr(fit)
    assert len(repr(fit)) < 200
