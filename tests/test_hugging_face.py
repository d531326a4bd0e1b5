import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from helpers import generate_noise

import hearabouts
from hearabouts.errors import ModelError, UsageError
from hearabouts.frontend.mel import iter_mel_energies
from hearabouts.nn.hugging_face import HuggingFaceEncoder, load_encoder


@pytest.fixture(scope="module")
def ast_directory(tmp_path_factory):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.ASTModel(transformers.ASTConfig(**sizes))
    torch.nn.init.normal_(model.embeddings.position_embeddings)
    model.save_pretrained(directory := tmp_path_factory.mktemp("ast"))
    return str(directory)


def compute_encoder_inputs(directory, samples):
    energies = np.concatenate(list(iter_mel_energies([samples], HuggingFaceEncoder(directory).load_frontend())))
    log_energies = torch.from_numpy(np.log(energies / energies.mean() + 1e-9)).T[None]
    return load_encoder(directory, len(energies)).normalize_inputs(log_energies)[0].numpy()


def test_whisper_inputs_match_feature_extractor_up_to_level(whisper_directory):
    expected = transformers.WhisperFeatureExtractor()(generate_noise(2), sampling_rate=16_000).input_features[0]
    actual = compute_encoder_inputs(str(whisper_directory), generate_noise(2))
    assert np.ptp((actual - expected[:, :200])[:, 2:-2]) < 0.01


def test_ast_inputs_approximate_feature_extractor(ast_directory):
    # Kaldi's frames start at the first sample, whereas the front end's are centered on it.
    expected = transformers.ASTFeatureExtractor()(generate_noise(2)[120:], sampling_rate=16_000).input_values[0][:190]
    actual = compute_encoder_inputs(ast_directory, generate_noise(2))[2:192]
    assert (actual - expected)[:, 8:].std() < 0.05 * expected.std()


def test_ast_with_short_window_keeps_first_position_embeddings(ast_directory):
    full_model = transformers.ASTModel.from_pretrained(ast_directory)
    all_embeddings = full_model.embeddings.position_embeddings[0, 2:].view(12, 101, -1)
    encoder = load_encoder(ast_directory, 100)
    torch.testing.assert_close(encoder.model.embeddings.position_embeddings[0, 2:], all_embeddings[:, :9].flatten(0, 1))
    assert encoder(torch.rand(3, 100, 128)).shape == (3, 2 * 2 * 16)  # the mean and the deviation of two states


def test_train_with_encoder_from_hub_is_accurate(scenes_manifest):
    try:
        HuggingFaceEncoder("openai/whisper-tiny").load_frontend()
    except ModelError:
        pytest.skip("Hugging Face cannot be reached")
    model = hearabouts.train(
        scenes_manifest, "pretrained", epochs=32, settings=["encoder=openai/whisper-tiny", "seconds=0.5"]
    )
    assert hearabouts.evaluate(model, scenes_manifest).accuracy > 0.75
    assert "https://huggingface.co/openai/whisper-tiny" in model.card.encoder_credit


def test_train_with_local_encoder_omits_its_directory_from_card(scenes_manifest, ast_directory):
    model = hearabouts.train(
        scenes_manifest, "pretrained", epochs=1, settings=[f"encoder={ast_directory}", "seconds=0.4"]
    )
    assert model.card.frontend.bands == 128
    assert "/" not in model.card.settings["network"]["encoder"] + model.card.encoder_credit


def test_train_with_unusable_encoder_raises_error_naming_it(scenes_manifest, tmp_path):
    with pytest.raises(ModelError, match="the encoder"):
        hearabouts.train(scenes_manifest, "pretrained", settings=[f"encoder={tmp_path}"])
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="is a bert; choose a Whisper or an AST"):
        hearabouts.train(scenes_manifest, "pretrained", settings=[f"encoder={tmp_path}"])


@pytest.mark.parametrize("damage", ["truncated", "empty", "missing_tensor", "wrong_shape", "nan"])
def test_load_encoder_reports_damaged_weights(ast_directory, tmp_path, damage):
    shutil.copy(Path(ast_directory, "config.json"), tmp_path)
    tensors = safetensors.torch.load_file(Path(ast_directory, "model.safetensors"))
    if damage == "missing_tensor":
        del tensors["layernorm.weight"]
    elif damage in ("wrong_shape", "nan"):
        tensors["layernorm.weight"] = torch.full((16,), torch.nan) if damage == "nan" else torch.ones(3)
    length = {"truncated": -100, "empty": 0}.get(damage)
    (tmp_path / "model.safetensors").write_bytes(safetensors.torch.save(tensors, {"format": "pt"})[:length])
    with pytest.raises(ModelError, match="its weights are incomplete or damaged"):
        load_encoder(str(tmp_path), 100)
