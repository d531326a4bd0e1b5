import gc
import hashlib
import os
import shutil
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

import hearabouts
from hearabouts.cli import main
from hearabouts.data.synthetic import synthesize_dataset
from hearabouts.execution.job import Job, default_executor

settings.register_profile(
    "fast", max_examples=30, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("fast")
gc.set_threshold(50_000)  # the default makes collections a tenth of the time of an ONNX export


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    os.environ["HEARABOUTS_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["HEARABOUTS_QUIET"] = "1"
    if "PYTEST_XDIST_WORKER" in os.environ:  # The workers share their traced graphs, which take seconds each.
        (graph_directory := tmp_path_factory.getbasetemp().parent / "graphs").mkdir(exist_ok=True)
        Path(os.environ["HEARABOUTS_CACHE"], "graphs").symlink_to(graph_directory)


@pytest.fixture(scope="session", autouse=True)
def subprocess_warning_filters(pytestconfig):
    """Export only the filters by category: PYTHONWARNINGS cannot match a message by regular expression."""
    os.environ["PYTHONWARNINGS"] = ",".join(entry for entry in pytestconfig.getini("filterwarnings") if "::" in entry)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Escape undecodable file names in captured logs, which xdist cannot send to its controller."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report


@pytest.fixture(scope="session")
def reference_directory():
    """Public test files that are not part of this repository."""
    directory = Path(os.environ.get("HEARABOUTS_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("the reference data is absent")
    return directory


@pytest.fixture(scope="session")
def yamnet_directory(reference_directory):
    """Makes `pretrained` take YAMNet's file from the reference data. No test downloads it."""
    if not (directory := reference_directory / "yamnet").is_dir():
        pytest.skip("YAMNet's file is absent")
    os.environ["HEARABOUTS_ENCODER_DIRECTORY"] = str(directory)
    return directory


@pytest.fixture(scope="session")
def scenes_manifest(tmp_path_factory):
    """A manifest of five synthetic scenes: 60 clips for training on two devices, 60 for testing on four."""
    return synthesize_dataset(tmp_path_factory.mktemp("scenes"), Job(), location_count=12, seconds=1.5)


def load_or_train_shared_model(tmp_path_factory, name, *args, **options):
    """Train a model once for all of xdist's workers, whose temporary directories have one parent."""
    directory = tmp_path_factory.getbasetemp()
    path = (directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory) / f"{name}.hear"
    with FileLock(path.with_suffix(".lock")):
        return hearabouts.load(path) if path.exists() else hearabouts.train(*args, out=path, **options)


@pytest.fixture(scope="session")
def model(scenes_manifest, tmp_path_factory):
    return load_or_train_shared_model(tmp_path_factory, "default", scenes_manifest, epochs=80)


@pytest.fixture(scope="session")
def baseline_model(scenes_manifest, tmp_path_factory):
    """A model that depends on the spectral shape and the level, so its accuracy is low on unseen devices."""
    settings = ["schedule.batch_size=16", "validation=0", "keep=last"]
    return load_or_train_shared_model(
        tmp_path_factory, "baseline", scenes_manifest, "baseline", epochs=40, settings=settings
    )


@pytest.fixture(scope="session")
def model_path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "scenes.hear"
    model.save(path)
    return path


@pytest.fixture(scope="session")
def whisper_directory(tmp_path_factory):
    """A directory with a small Whisper model whose weights are random."""
    import transformers

    stack_sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in stack_sizes.items()}
    directory = tmp_path_factory.mktemp("whisper")
    transformers.WhisperModel(transformers.WhisperConfig(d_model=16, **sizes)).save_pretrained(directory)
    return directory


@pytest.fixture
def in_process_workers():
    """Run the jobs of `compare` on a thread, because each worker process takes seconds to import torch."""
    with ThreadPoolExecutor(1) as executor, default_executor.set(executor):
        yield


@pytest.fixture
def stub_onnx_export():
    """Make trained models predict with their torch classifier, which skips an ONNX export of several seconds."""
    import onnx
    import torch

    from hearabouts.inference.footprint import Footprint
    from hearabouts.inference.head import Head, HeadConfig
    from hearabouts.inference.runtime import OnnxEncoder

    encoders_by_graph = {}

    def export_classifier(classifier, windows, use_float16, job, statistics_layer=None):
        def encode_windows(windows):
            with torch.no_grad():
                logits, embeddings = classifier(torch.tensor(windows))
            return {"logits": logits.numpy(), "embedding": embeddings.numpy()}

        digest = hashlib.sha256(encode_windows(windows)["logits"]).hexdigest()
        graph = onnx.ModelProto(doc_string=digest).SerializeToString()
        encoders_by_graph[graph] = SimpleNamespace(
            window_shape=windows.shape[1:],
            output_sizes={"logits": classifier.class_count, "embedding": classifier.embedding_size},
            encode_windows=encode_windows,
        )
        return graph, Head(HeadConfig(input="logits"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hearabouts.training.onnx_export.export_classifier", export_classifier)
        patch.setattr(
            "hearabouts.inference.predictor.OnnxEncoder",
            lambda graph: encoders_by_graph.get(graph) or OnnxEncoder(graph),
        )
        patch.setattr("hearabouts.inference.footprint.compute_model_footprint", lambda *_: Footprint(0, 0, 0, 0))
        # A unique digest keeps other tests from loading these models from the cache.
        patch.setattr("hearabouts.training.model_cache._SOURCE_DIGEST", uuid.uuid4().hex)
        yield patch


@pytest.fixture
def unmuted_tones(monkeypatch):
    """Treat no audio as a recorder's fault, so that steady tones can serve as test signals."""
    monkeypatch.setattr("hearabouts.audio.mono.measure_fault_power", lambda *_: 0.0)


@pytest.fixture(scope="session")
def park_audio_path(scenes_manifest):
    return scenes_manifest.parent / "audio" / "park-3-studio.wav"


@dataclass
class CliResult:
    status: int
    out: str
    err: str


@pytest.fixture
def run_cli(capsys):
    def run_command(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return CliResult(status, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    # The fake device lets a page record without a microphone.
    arguments = ["--disable-quic", "--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


@pytest.fixture(scope="module")
def start_server():
    """A function that serves `create_app(...)` with uvicorn on a free loopback port, and returns the URL."""
    import uvicorn

    def start_app(*args, **options):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        server = uvicorn.Server(uvicorn.Config(hearabouts.create_app(*args, **options), log_config=None, ws="none"))
        stack.enter_context(ThreadPoolExecutor(1)).submit(server.run, [listener])
        stack.callback(setattr, server, "should_exit", True)
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    with ExitStack() as stack:
        yield start_app


@pytest.fixture
def unlabeled_directory(scenes_manifest, tmp_path):
    """Thirty of the synthetic clips, of three scenes. A name starts with its scene."""
    (directory := tmp_path / "card").mkdir()
    for scene in ("park", "rain", "tram"):
        for path in sorted(scenes_manifest.parent.glob(f"audio/{scene}-*-studio.wav"))[:10]:
            shutil.copy(path, directory)
    return directory
