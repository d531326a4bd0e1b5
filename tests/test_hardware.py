import platform
import subprocess
import sys
from contextlib import nullcontext
from copy import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import SMALL_SETTINGS, build_classifier, generate_noise, write_audio

import hearabouts
from hearabouts.execution.job import Job
from hearabouts.inference.card import Windowing
from hearabouts.nn.onnx_conversion import trace_graph
from hearabouts.training import gradient_check, hardware
from hearabouts.training.batches import BatchLoader, ResidentFeatures, build_example_dataset
from hearabouts.training.crops import sample_crops
from hearabouts.training.learner import Learner
from hearabouts.training.recipes.builtin import RECIPES
from hearabouts.training.recipes.settings import Schedule
from hearabouts.training.training_data import prepare_training_data


def test_train_with_two_ranks_matches_single_process(scenes_manifest, tmp_path):
    small_options = "".join(f"|--set|{setting}" for setting in (*SMALL_SETTINGS, "batch_norm=true"))
    commands = [
        f"train|{scenes_manifest}|--out|{tmp_path}/default.hear|--epochs|35|--set|windows.seconds=0.75",
        # The teacher and the student have the layers of `baseline`, so one traced graph serves them and other tests.
        f"train|{scenes_manifest}|--out|{tmp_path}/kd.hear|--epochs|2|--recipe|kd-mmd{small_options}",
    ]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone"]
    script_arguments = ["--local-addr", "127.0.0.1", Path(__file__).with_name("distributed_script.py")]
    result = subprocess.run(
        [*launcher, *script_arguments, *commands], capture_output=True, text=True, check=False, timeout=200
    )
    assert result.returncode == 0, result.stderr
    assert (result.stderr.count("Saved"), "Warning" in result.stderr) == (2, False)
    assert hearabouts.evaluate(tmp_path / "default.hear", scenes_manifest).accuracy > 0.8


@pytest.mark.parametrize(
    ("has_cuda", "has_mps", "accelerator", "expected"),
    [
        (True, True, "auto", "cuda"),
        (False, True, "auto", "mps"),
        (False, False, "auto", "cpu"),
        (True, False, "cpu", "cpu"),
    ],
)
def test_select_torch_device_prefers_gpu_unless_accelerator_is_set(
    monkeypatch, has_cuda, has_mps, accelerator, expected
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    monkeypatch.setattr(hardware, "_find_cuda_failure", lambda index: None)
    assert hardware.select_torch_device(Schedule(accelerator=accelerator)).type == expected


def test_train_with_unavailable_accelerator_prints_its_name(run_cli, scenes_manifest, tmp_path):
    accelerator = "cuda" if torch.backends.mps.is_available() else "mps"
    result = run_cli("train", scenes_manifest, "--out", tmp_path / "m.hear", "--accelerator", accelerator)
    assert (result.status, f"no {accelerator} device" in result.err) == (2, True)


@pytest.mark.parametrize(
    "name", [name for name in RECIPES if name not in ("pretrained", "distilled") and not name.startswith("kd")]
)
def test_method_update_on_meta_device_uses_no_cpu_tensor(scenes_manifest, name, monkeypatch):
    """The meta device computes nothing, but like a GPU it raises an error if an operation also has a CPU tensor."""
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())
    recipe = hearabouts.load_recipe(name, [*SMALL_SETTINGS, "mixstyle=1", "mixup_alpha=1", "probability=1"])
    training_data = prepare_training_data(hearabouts.load_dataset(scenes_manifest), None, recipe, 0, Job())
    classifier = build_classifier(recipe, 20, 5).to("meta")
    auxiliary_module = recipe.method.build_auxiliary_module(classifier, 2)
    learner = Learner(classifier, auxiliary_module, replace(recipe.schedule, optimiser="sgd"), 1)
    learner.backward_and_step = lambda loss, only=None: loss.backward()
    batches = []
    for clips, _ in recipe.method.partition_clips(training_data.train, 8):
        dataset = build_example_dataset(clips, 8, training_data, recipe, [], Job())
        loader = BatchLoader(dataset, recipe, Windowing(20, 20, False), classifier.scaling, [0], 1)
        batches.append(loader.load_batch(0, np.random.default_rng(0)))
    recipe.method.update(batches, learner)  # Reading a value on the host, which a CUDA graph forbids, would raise too.
    assert all(weight.grad.is_meta for weight in classifier.parameters())


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("recipe", ["default", "cp-mobile", "kd-mcd", "mmd"])
def test_train_on_gpu_converges_like_cpu(scenes_manifest, recipe, stub_onnx_export):
    """Dropout draws other random numbers on a GPU, so only the means over several epochs agree."""
    mean_losses = []
    for accelerator in ("cpu", torch.accelerator.current_accelerator().type):
        settings = [f"accelerator={accelerator}", "windows.seconds=0.5", "schedule.batch_size=16"]
        curve = hearabouts.train(scenes_manifest, recipe, epochs=40, settings=settings).card.learning_curve
        mean_losses.append([np.mean([metrics["loss"] for metrics in epochs]) for epochs in (curve[:10], curve[-10:])])
    assert mean_losses[1] == pytest.approx(mean_losses[0], rel=0.15)
    assert mean_losses[1][1] < 0.8 * mean_losses[1][0]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is configured")
@pytest.mark.parametrize(("tunables", "expected_call_count"), [("", 5), ("glibc.malloc.mmap_max=9", 0)])
def test_configure_torch_resets_allocator_options_and_respects_host_options(monkeypatch, tunables, expected_call_count):
    monkeypatch.setenv("GLIBC_TUNABLES", tunables)
    monkeypatch.setattr(hardware, "ctypes", SimpleNamespace(CDLL=lambda name: libc))
    libc = Mock()
    with pytest.raises(KeyboardInterrupt), hardware.configure_torch(0, torch.device("cpu"), Job()):
        raise KeyboardInterrupt
    calls = [call.args for call in libc.mallopt.call_args_list]
    assert len(calls) == expected_call_count
    assert dict(calls).items() <= {-4: 65_536, -3: 32 << 20, -1: 64 << 20}.items()  # the defaults in mallopt(3)


def test_select_torch_device_skips_gpu_that_build_cannot_run(monkeypatch, caplog):
    def raise_kernel_error(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nDetails")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    assert (hardware.select_torch_device(Schedule()).type, "no kernel image" in caplog.text) == ("cpu", True)
    with pytest.raises(hearabouts.HearaboutsError, match=r"no kernel image.*--accelerator cpu"):
        hardware.select_torch_device(Schedule(accelerator="cuda"))


@pytest.mark.parametrize("name", ["default", "cp-mobile", "lcnn", "baseline"])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_select_verified_device_detects_wrong_activation_gradients(name, is_faulty, monkeypatch, caplog):
    """The stand-in for a GPU rounds differently and, if faulty, reads the first layer's gradient in the wrong order."""
    gpu, compute_gradients, rng = torch.device("cpu", 1), gradient_check.compute_gradients, np.random.default_rng(0)

    def compute_on_stand_in(classifier, windows, device, uses_bfloat16):
        if device != gpu:
            return compute_gradients(classifier, windows, device, uses_bfloat16)

        def scramble_gradient(layer, inputs, output):
            output.register_hook(lambda gradient: gradient.permute(0, 2, 3, 1).reshape(gradient.shape))

        layer = next(layer for layer in classifier.modules() if isinstance(layer, torch.nn.Conv2d))
        with layer.register_forward_hook(scramble_gradient) if is_faulty else nullcontext():
            return compute_gradients(classifier, np.nextafter(windows, 2 * windows), torch.device("cpu"), uses_bfloat16)

    monkeypatch.setattr(gradient_check, "compute_gradients", compute_on_stand_in)
    torch.manual_seed(0)
    classifier = build_classifier(hearabouts.load_recipe(name, SMALL_SETTINGS), 40, 5)
    windows = rng.lognormal(size=(4, 40, 20)).astype(np.float32)
    device = gradient_check.select_verified_device(classifier, windows, gpu, Schedule(precision="bfloat16"))
    assert (device != gpu, "differ from those of the CPU" in caplog.text) == (is_faulty, is_faulty)
    assert all(weight.grad is None for weight in classifier.parameters())


@pytest.mark.parametrize(
    "settings", [[], ["swap_silence=false"], ["keep_silence=true", "band_shift=0", "time_roll=false"]]
)
def test_resident_features_give_same_crops_as_cache(tmp_path, settings):
    for index in range(6):
        samples = np.r_[generate_noise(0.5 + index / 10, seed=index), np.zeros(3000 * (index % 3))]
        write_audio(tmp_path / f"{index % 2}/{index}.wav", samples)
    recipe, indices = hearabouts.load_recipe("default", settings), np.array([5, 0, 2, 2, 1, 4, 3])
    data = prepare_training_data(hearabouts.load_dataset(tmp_path), None, recipe, 0, Job())
    examples = build_example_dataset(data.train, 8, data, recipe, [], Job()).examples
    arguments = Windowing(40, 40, recipe.windows.keep_silence), recipe.augmentation
    expected = sample_crops([examples[index] for index in indices], *arguments, np.random.default_rng(0))
    actual = ResidentFeatures(examples, torch.device("cpu")).sample_crops(indices, *arguments, np.random.default_rng(0))
    np.testing.assert_array_equal(actual, expected)


def test_configure_torch_and_export_keep_host_precision_setting(monkeypatch, request):
    convolution = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, convolution, "fp32_precision", convolution.fp32_precision))
    convolution.fp32_precision = "ieee"
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with hardware.configure_torch(0, torch.device("cpu"), Job()):
        trace_graph(torch.nn.Linear(3, 2), np.ones((2, 4, 3), np.float32), ["embedding"], Job())
    assert (convolution.fp32_precision, torch.backends.cudnn.benchmark) == ("ieee", True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("recipe", ["default", "dann", "mcd", "lcnn"])
def test_cuda_graph_gives_same_losses_as_eager_steps_and_resumes(
    scenes_manifest, recipe, monkeypatch, stub_onnx_export
):
    def train_for_losses(callback=lambda metrics: None):
        history, settings = [], ["accelerator=cuda", "schedule.batch_size=16"]
        hearabouts.train(scenes_manifest, recipe, epochs=6, settings=settings, callbacks=[history.append, callback])
        return [metrics["loss"] for metrics in history]

    expected = train_for_losses()
    monkeypatch.setattr("hearabouts.training.checkpoints.Checkpoint.is_due", True)
    with pytest.raises(KeyboardInterrupt):
        train_for_losses(Mock(side_effect=[None, None, KeyboardInterrupt]))
    assert train_for_losses() == expected
    monkeypatch.setattr("hearabouts.training.loop.Trainer._is_capturable", False)
    assert train_for_losses() == expected
