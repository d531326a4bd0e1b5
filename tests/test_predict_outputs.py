import codecs
import csv
import io
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import generate_noise, write_audio

import hearabouts
from hearabouts.errors import HearaboutsError


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audio(Path("set/a.wav"))
    write_audio(Path("set/b.wav"), seed=1)
    Path("set/meta.csv").write_text("file,label\na.wav,rain\nb.wav,rain\n")


def read_directory_contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        "set/a.wav --out set/b.wav",
        "--out set/a.wav set/b.wav",
        "set --out set/meta.csv",
        "set --out set/../set/metadata.csv",
        "set --out set/evaluation_setup/fold1_test.csv",
        "set/meta.csv --out set/meta.csv",
        "set/a.wav --format audacity --out set/b.wav",
        "set/a.wav --out a.png --plot ./a.png",
        "set --out plots --plot plots",
        "set --out plots/a.wav.png --plot plots",
    ],
)
def test_predict_refuses_to_replace_input_even_with_overwrite(run_cli, arguments):
    expected_contents = read_directory_contents()
    assert run_cli("predict", "starter", *arguments.split(), "--overwrite").status in (1, 2)
    assert read_directory_contents() == expected_contents


@pytest.mark.parametrize(("name", "has_bom"), [("p.csv", True), ("p.tsv", False), ("p.selections.txt", False)])
def test_predict_replaces_only_unmodified_output(run_cli, name, has_bom):
    command, output_path = ("predict", "starter", "set", "--out", name), Path(name)
    assert [run_cli(*command).status for _ in range(2)] == [0, 0]
    content = output_path.read_bytes()
    assert content.startswith(codecs.BOM_UTF8) == has_bom
    output_path.write_bytes(content + b"edited")
    assert (run_cli(*command).status, output_path.read_bytes()) == (1, content + b"edited")
    assert (run_cli(*command, "--overwrite").status, output_path.read_bytes()) == (0, content)


def test_predict_audacity_keeps_corrected_labels_and_finishes_other_files(run_cli):
    command = ("predict", "starter", "set", "--format", "audacity", "--out", "labels")
    assert run_cli(*command).status == 0
    Path("labels/a.wav.txt").write_text("0\t1\tcorrected\n")
    Path("labels/b.wav.txt").unlink()
    result = run_cli(*command)
    assert (result.status, result.err.count("error: ")) == (1, 1)
    assert Path("labels/a.wav.txt").read_text() == "0\t1\tcorrected\n"
    assert Path("labels/b.wav.txt").read_text().startswith("0.000000\t1.000000\t")


@pytest.mark.skipif(sys.platform != "linux", reason="needs symbolic links and long paths")
def test_predict_audacity_gives_each_recording_its_own_file(run_cli):
    for seconds, last_letter in ((2, "x"), (3, "y")):
        write_audio(Path("set", "n" * 250 + last_letter + ".wav"), generate_noise(seconds))
    Path("labels").mkdir()
    Path("labels/b.wav.txt").symlink_to("a.wav.txt")
    result = run_cli("predict", "starter", "set", "--format", "audacity", "--out", "labels", "--overwrite")
    assert result.status == 1
    assert "both set/a.wav and set/b.wav" in result.err
    assert sorted(float(path.read_text().split()[1]) for path in Path("labels").glob("nnn*.txt")) == [2, 3]


def test_plot_timeline_keeps_foreign_file():
    Path("photo.png").write_bytes(b"a photo")
    with pytest.raises(HearaboutsError, match="overwrite"):
        hearabouts.plot_timeline("starter", "set/a.wav", "photo.png")
    assert Path("photo.png").read_bytes() == b"a photo"


@pytest.mark.parametrize("detail", ["--timeline", "--windows"])
def test_raven_begin_time_counts_rejected_files_and_names_used_channel(run_cli, detail):
    write_audio(Path("0.wav"), np.append(generate_noise(3), [np.nan] * 8000), subtype="FLOAT")
    Path("1.wav").write_text("not audio")
    write_audio(Path("2.wav"), np.zeros(32_000))
    write_audio(Path("3.wav"), generate_noise(0.125))
    write_audio(Path("4.wav"), np.stack([np.zeros(16_000), generate_noise()], axis=1))
    result = run_cli("predict", "starter", "?.wav", "4.wav", "set/a.wav", "--format", "raven", detail)
    rows = list(csv.DictReader(io.StringIO(result.out), delimiter="\t"))
    assert [(Path(row["Begin Path"]).name, float(row["Begin Time (s)"]), row["Channel"]) for row in rows] == [
        ("2.wav", 3.5, "1"),
        ("4.wav", 5.625, "2"),
        ("4.wav", 6.625, "2"),
        ("a.wav", 7.625, "1"),
    ]


def test_predict_repeats_when_wildcard_matches_own_output(run_cli):
    Path("set/meta.csv").unlink()
    assert [run_cli("predict", "starter", "set/*", "--out", "set/result.csv").status for _ in range(2)] == [0, 0]


def test_raven_begin_time_counts_every_part_of_rejected_file(run_cli):
    first_part = write_audio(Path("0.wav"), np.full(16_000, np.nan), subtype="FLOAT").read_bytes()
    Path("0.wav").write_bytes(first_part + write_audio(Path("0.wav"), generate_noise(2, 8000), 8000).read_bytes())
    result = run_cli("predict", "starter", "0.wav", "set/a.wav", "--format", "raven")
    assert [float(row["Begin Time (s)"]) for row in csv.DictReader(io.StringIO(result.out), delimiter="\t")] == [3]
