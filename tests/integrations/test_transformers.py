import pytest
import torch

import ranvier
from tests.integrations.twins import assert_train_alike, twins
from tests.support import assert_close

transformers = pytest.importorskip("transformers")

VOCABULARY = 50
TOLERANCE = 5e-5
compiled_back_ends = pytest.mark.backends("numba", "cuda")


@pytest.fixture(autouse=True)
def full_precision_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def language_model(kind, device):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 16}
    sizes |= {"initializer_range": 0.4, "tie_word_embeddings": False, "time_step_min": 0.05, "time_step_max": 0.5}
    if kind == "Mamba2":
        sizes |= {"num_heads": 4, "head_dim": 8, "n_groups": 2, "chunk_size": 8, "time_step_limit": (0.02, 0.6)}
    config = getattr(transformers, f"{kind}Config")(**sizes)
    return getattr(transformers, f"{kind}ForCausalLM")(config).to(device)


def left_padded_prompts(device):
    tokens = torch.randint(3, VOCABULARY, (2, 11), device=device)
    mask = torch.ones_like(tokens)
    mask[0, :3] = 0
    return {"input_ids": tokens, "attention_mask": mask}


@compiled_back_ends
@pytest.mark.parametrize("kind", ["Mamba", "Mamba2"])
def test_mamba_trains_alike(backend, kind):
    prompts = left_padded_prompts(backend.device)
    plain, fused = twins(language_model(kind, backend.device).train(), 2)
    assert_train_alike(plain, fused, lambda model: model(**prompts, use_cache=False).logits, TOLERANCE, rate=1e-3)


@compiled_back_ends
@pytest.mark.parametrize("kind", ["Mamba", "Mamba2"])
@pytest.mark.parametrize("beams", [1, 2])
def test_mamba_generates_the_same_tokens(backend, kind, beams):
    prompts = left_padded_prompts(backend.device)
    options = {"max_new_tokens": 12, "num_beams": beams, "eos_token_id": None, "disable_compile": True}
    expected, actual = (
        model.generate(**prompts, **options, return_dict_in_generate=True, output_logits=True)
        for model in twins(language_model(kind, backend.device).eval(), 2)
    )
    assert torch.equal(actual.sequences, expected.sequences) and len(expected.sequences[:, 11:].unique()) > 4
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits), TOLERANCE)


@pytest.mark.backends("reference")
@torch.no_grad()
def test_a_long_prefill_matches_and_still_calls_hooks(backend):
    plain, fused = twins(language_model("Mamba", "cpu").eval(), 2)
    for model in (plain, fused):
        model.backbone.layers[0].mixer.out_proj.register_forward_hook(lambda layer, inputs, output: -output)
    tokens = torch.randint(VOCABULARY, (2, 40))
    assert_close(fused(tokens).logits, plain(tokens).logits, TOLERANCE)


@pytest.mark.backends("reference")
@pytest.mark.parametrize("kind", ["Mamba", "Mamba2"])
def test_a_prompt_fed_in_pieces_equals_one_call_gradients_included(backend, kind):
    plain, fused = twins(language_model(kind, "cpu").eval(), 2)
    tokens, cache, pieces = torch.randint(VOCABULARY, (2, 9)), {}, []
    for piece in tokens.split([2, 4, 3] if kind == "Mamba2" else [2, 4, 1, 2], dim=1):
        out = fused(piece, use_cache=True, **cache)
        cache = {name: value for name, value in out.items() if isinstance(value, transformers.Cache)}
        pieces.append(out.logits)
    outputs = torch.cat(pieces, dim=1), plain(tokens, use_cache=False).logits
    assert_close(*outputs, TOLERANCE)
    leaves = (model.backbone.layers[0].mixer.A_log for model in (fused, plain))
    assert_close(*(torch.autograd.grad(y.sum(), A)[0] for y, A in zip(outputs, leaves, strict=True)), TOLERANCE)


def vision_model(kind, **settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 20, "patch_size": 4}
    if kind == "ViTDet":
        settings = {"use_relative_position_embeddings": True, "window_block_indices": [0], **settings}
        model = transformers.VitDetModel(transformers.VitDetConfig(**sizes, window_size=3, **settings))
    else:
        sizes |= {"window_size": 3, "global_attn_indexes": [1], "mlp_dim": 32, "output_channels": 8}
        model = transformers.SamVisionModel(transformers.SamVisionConfig(**sizes, attn_implementation=kind, **settings))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)  # the position tables start at zero
    return model


@compiled_back_ends
@pytest.mark.parametrize("kind", ["sdpa", "eager", "ViTDet"])
def test_sam_and_vitdet_train_alike(backend, kind):
    images = torch.randn(2, 3, 20, 20, device=backend.device)
    plain, fused = twins(vision_model(kind).to(backend.device), 2)
    assert_train_alike(plain, fused, lambda model: model(images).last_hidden_state, TOLERANCE)


@pytest.mark.backends("reference")
def test_tables_are_resized_for_an_image_of_another_shape(backend):
    images = torch.randn(1, 3, 16, 28)
    assert_train_alike(*twins(vision_model("ViTDet"), 2), lambda model: model(images).last_hidden_state, TOLERANCE)


@pytest.mark.backends("reference")
@pytest.mark.parametrize("kind", ["eager", "ViTDet"])
def test_attention_maps_still_come_when_asked_for(backend, kind):
    images = torch.randn(1, 3, 20, 20)
    expected, actual = (model(images, output_attentions=True).attentions for model in twins(vision_model(kind), 2))
    assert len(actual) == len(expected) == 2 and all(map(torch.equal, actual, expected))


def test_attention_without_relative_positions_is_left():
    report = ranvier.accelerate(vision_model("sdpa", use_rel_pos=False))
    assert not report.swapped and "no relative positions" in str(report)


@pytest.mark.slow
@torch.no_grad()
def test_the_real_sam_gives_the_same_masks_on_a_photo():
    photo = torch.from_numpy(pytest.importorskip("skimage.data").astronaut()).permute(2, 0, 1)[None] / 255
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    pixels = (torch.nn.functional.interpolate(photo, size=1024, mode="bilinear") - mean) / deviation
    face_suit_helmet = torch.tensor([[[[450.0, 240.0]], [[330.0, 720.0]], [[760.0, 830.0]]]])
    model = transformers.SamModel.from_pretrained("facebook/sam-vit-base")
    expected = model(pixels, input_points=face_suit_helmet).pred_masks > 0
    assert len(ranvier.accelerate(model).swapped) == 12
    actual = model(pixels, input_points=face_suit_helmet).pred_masks > 0
    overlap = (actual & expected).sum((-2, -1)) / (actual | expected).sum((-2, -1))
    print("IoU of each mask:", overlap.flatten().tolist(), "areas:", expected.sum((-2, -1)).flatten().tolist())
    assert overlap.min() > 0.999
